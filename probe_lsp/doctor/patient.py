"""The program that `probe doctor` tries things on. A copy of it runs, since probe never blames its own files."""

import json
import select
import sys

import torch

from probe_lsp.numerics.kernel_queue import kernel_fault

BAD_STEP = 20


def train(device: str, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    score = model(torch.ones(8, 4, device=device)).tanh() + (-2 if step == BAD_STEP else 2)
    loss = score.log().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def describe() -> dict[str, str | None]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return {
        "torch": torch.__version__,
        "accelerator": accelerator.type if accelerator else None,
        "kernel_fault": kernel_fault(torch.device("cuda", 0)) if torch.cuda.is_available() else None,
    }


def main(task: str, device: str) -> None:
    model = torch.nn.Linear(4, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if task == "fail":
        for step in range(BAD_STEP + 1):
            train(device, step, model, optimizer)
        return
    print(json.dumps(describe()), flush=True)
    # Until the doctor closes the pipe, or dies.
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        train(device, 0, model, optimizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
