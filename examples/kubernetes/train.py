"""Fits a line to noisy points that the workers draw. STOKER_ADDRESS names them; without it, they run here."""

import numpy as np

import stoker

TRUTH = np.arange(8.0)


class Points:
    """It is shipped with the job, so the workers' image need not have it."""

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        x = stoker.rng().normal(size=len(TRUTH))
        return x, x @ TRUTH + stoker.rng().normal(scale=0.1)


def main():
    weights = np.zeros_like(TRUTH)
    with stoker.Loader(Points(), batch_size=64, shuffle=True) as loader:
        for epoch in range(3):
            for x, y in loader:
                error = x @ weights - y
                weights -= 0.1 * error @ x / len(y)
            print(f"epoch {epoch}: loss {np.mean(error**2):.4f}", flush=True)
    print("weights:", *np.rint(weights).astype(int))


if __name__ == "__main__":
    main()
