"""Train `torch.nn.Transformer` to reverse a list of digits. One line moves it onto attnkern's kernels.

python examples/train_reverser.py [steps]
"""

import sys

import torch
from torch import nn

import attnkern

DIGITS, LENGTH, WIDTH = 10, 8, 32
START = DIGITS


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(DIGITS + 1, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.transformer = nn.Transformer(WIDTH, 4, 1, 1, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=START)
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, source.device)
        states = self.transformer(*(self.tokens(x) + self.positions for x in (source, previous)), tgt_mask=causal)
        return self.head(states)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Reverser().to(device)
attnkern.patch(model)  # <- the one line
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(1, 1 + (int(sys.argv[1]) if len(sys.argv) > 1 else 200)):
    source = torch.randint(DIGITS, (32, LENGTH), device=device)
    target = source.flip(1)
    loss = nn.functional.cross_entropy(model(source, target).flatten(0, 1), target.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step:3d}  loss {loss.item():.4f}")
