"use strict";
for (const group of document.querySelectorAll(".choices")) {
  if (!group.querySelector("select")) continue;
  const show = () => {
    const chosen = Array.from(group.querySelectorAll("select"), (menu) => menu.value).join("|");
    for (const table of group.querySelectorAll("[data-choice]")) table.hidden = table.dataset.choice !== chosen;
  };
  group.addEventListener("change", show);
  addEventListener("pageshow", show); // a browser may restore the menus
}
