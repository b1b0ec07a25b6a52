"""A Griffe extension that lists the fields of result types in the API reference, each with its line's comment."""

import griffe


class FieldComments(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        described = cls.docstring.value if cls.docstring else ""
        if "Args:" in described or "Attributes:" in described:
            return
        fields = [x for x in cls.members.values() if x.is_attribute and x.is_public and "property" not in x.labels]
        if cls.docstring and fields:
            comments = {field.name: field.source.partition("  # ")[2] for field in fields}
            lines = (f"    {name}: {comment}" for name, comment in comments.items())
            cls.docstring.value += "\n\nAttributes:\n" + "\n".join(lines)
