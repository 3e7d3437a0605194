"""Train a byte-level language model on a text file, and print a sample of what it writes.

    python examples/language_model.py [FILE] [--lanes]

By default windows are shuffled and each starts from a blank state. With --lanes each row continues the row
of the batch before, so the state carries over: truncated backpropagation through time. The default file is
Shakespeare (public domain, collected by Andrej Karpathy).
"""

import argparse
import math
import os
from pathlib import Path

import torch
from torch import nn

import gpu_shuffle as gs

SHAKESPEARE = Path(__file__).parents[2] / "shared" / "data" / "text" / "shakespeare.txt"
NEWLINE = ord("\n")
REPORT_STEPS = 100


class LanguageModel(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.embed = nn.Embedding(256, width // 4)
        self.recur = nn.LSTM(width // 4, width, batch_first=True)
        self.predict = nn.Linear(width, 256)

    def forward(self, tokens, state=None):
        outputs, state = self.recur(self.embed(tokens), state)
        return self.predict(outputs), state


@torch.no_grad()
def sample(model, device, count=300):
    tokens, state = [NEWLINE], None
    for _ in range(count):
        logits, state = model(torch.tensor([tokens[-1:]], device=device), state)
        tokens.append(int(torch.multinomial((logits[0, 0] / 0.8).softmax(0), 1)))
    return bytes(tokens).decode(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", default=str(SHAKESPEARE))
    parser.add_argument("--lanes", action="store_true", help="carry the state from batch to batch")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in a window")
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()
    if "://" not in args.file and not os.path.exists(args.file):
        parser.error(f"give a text file; there is no {args.file}")

    # Any function from a string to ids will do, as will a Hugging Face tokenizer.
    windows = gs.Windows(gs.Text(args.file), "text", args.length, tokenizer=str.encode, separator=NEWLINE)
    loader = gs.Loader(windows, args.batch_size, order=gs.Lanes() if args.lanes else gs.Shuffle())
    print(f"{loader.num_rows:,} windows, {len(loader):,} steps an epoch")

    torch.manual_seed(0)
    model = LanguageModel().to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        state, losses = None, []
        for step, batch in enumerate(loader, 1):
            logits, state = model(batch["input"], state)
            state = tuple(part.detach() for part in state) if args.lanes else None
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["target"].flatten())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
            if step % REPORT_STEPS == 0 or step == len(loader):
                print(f"epoch {epoch}, step {step}: {torch.stack(losses).mean() / math.log(2):.3f} bits a byte")
                losses = []
    print(sample(model, loader.device))


if __name__ == "__main__":
    main()
