"""Train a small convolutional network on handwritten digits with torch, on a GPU if there is one.

The loader yields tensors that are already on the device. The exit status is 1 if the accuracy is too low.
"""

import digits
import torch
from torch import nn

import stoker


def network() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, digits.SIDE)),
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (digits.SIDE // 2) ** 2, digits.CLASSES),
    )


def main() -> None:
    args = digits.parse_arguments(__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"training on {device}")
    options = {"batch_size": digits.BATCH_SIZE, "to": "torch", "device": device, "workers": args.workers}

    with stoker.Loader(digits.Digits(train=True), shuffle=True, drop_last=True, **options) as loader:
        loader.start_async_prefetch()
        torch.manual_seed(0)
        model = network().to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
        for epoch in range(args.epochs):
            total = torch.zeros((), device=device)  # summed there, so that no step waits for the device
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
            print(f"epoch {epoch}: loss {total.item() / len(loader):.4f}")

    model.eval()
    with stoker.Loader(digits.Digits(train=False), **options) as held_out, torch.no_grad():
        correct = sum((model(images).argmax(1) == labels).sum() for images, labels in held_out)
    digits.judge(int(correct), args.accuracy)


if __name__ == "__main__":
    main()
