"""Wherever in a step a letter is opened, hooks come and go between steps, and the program computes the same."""

import os
import threading
import time

import pytest
import torch

import probe_lsp
from probe_lsp.analysis.run import Run
from probe_lsp.capture import lifecycle
from probe_lsp.options import Options
from probe_lsp.trace import layout, mailbox
from probe_lsp.trace.mailbox import Letter, Reply
from probe_lsp.trace.reader import read_records
from probe_lsp.trace.records import Step

MODELS = """
first, second = nn.Linear(4, 4), nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))
weights = [*first.parameters(), *second.parameters()]
def loss_at(step):
    h = first(torch.randn(8, 4))
    POST(step)
    return (second(h).abs() + 1 - 999 * (step == BAD)).log().mean()  # culprit
"""
# Each loop, with the number that probe gives its step 6, which is the first whole one after the letter.
LOOPS = {
    "adam": (
        "optimizer = torch.optim.Adam(weights)",
        "optimizer.zero_grad(); loss_at(step).backward(); optimizer.step()",
        6,
    ),
    "sgd, which keeps no count": (
        "optimizer = torch.optim.SGD(weights, 0.1)",
        "optimizer.zero_grad(); loss_at(step).backward(); optimizer.step()",
        0,
    ),
    "accumulation": (
        "optimizer = torch.optim.Adam(weights)",
        "loss_at(step).backward(); loss_at(-1).backward(); optimizer.step(); optimizer.zero_grad()",
        6,
    ),
    "closure": (
        "optimizer = torch.optim.Adam(weights)",
        "optimizer.step(lambda: optimizer.zero_grad() or loss_at(step).backward())",
        6,
    ),
    "scaler and scheduler": (
        "optimizer = torch.optim.Adam(weights); scaler = torch.amp.GradScaler('cpu'); schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)",
        "scaler.scale(loss_at(step)).backward(); scaler.step(optimizer); scaler.update(); schedule.step(); optimizer.zero_grad()",
        6,
    ),
    "two optimizers": (
        "one, other = torch.optim.Adam(first.parameters()), torch.optim.Adam(second.parameters())",
        "loss_at(step).backward(); one.step(); other.zero_grad(); loss_at(-1).backward(); other.step(); one.zero_grad()",
        6,
    ),
    "the user's own modes and hooks": (
        "optimizer = torch.optim.Adam(weights); import contextlib; stack = contextlib.ExitStack(); stack.enter_context(torch.device('cpu')); "
        "from torch.optim.optimizer import register_optimizer_step_post_hook as hook; [stack.enter_context(hook(lambda *_: None)) for _ in 'ab']",
        "optimizer.zero_grad(); loss_at(step).backward(); optimizer.step(); step == 19 and stack.close()",
        6,
    ),
}
BY_HAND = "loss_at(step).backward()\n    for each in weights: each.data -= 0.1 * each.grad; each.grad = None"


@pytest.fixture
def post(scripts, monkeypatch, eventually):
    """Runs a loop that gets each letter in the middle of a step's forward pass."""
    threads = []

    def run(source, letters, bad=None):
        directory = layout.new_run_path(scripts.folder / "dumps")
        options, letters = Options(run=str(directory), attached=True, project=str(scripts.folder)), dict(letters)

        def deliver(step):
            if wish := letters.pop(step, None):
                letter = Letter(time.time_ns(), wish, options.to_json())
                mailbox.send(os.getpid(), letter)
                threads.append(threading.Thread(target=lifecycle.letters.answer, args=(letter.sent,), daemon=True))
                threads[-1].start()
                eventually(lambda: mailbox.read(os.getpid(), Reply, letter.sent))

        monkeypatch.setattr("builtins.POST", deliver, raising=False)
        monkeypatch.setattr("builtins.BAD", bad, raising=False)
        result = scripts.plain(MODELS + source)
        result.directory, result.report = directory, Run(directory).report()
        return result

    yield run
    probe_lsp.stop()
    for thread in threads:
        thread.join(60)


def loop(setup, body):
    return f"{setup}\nfor step in range(20):\n    {body}\nresult = repr([each.tolist() for each in weights])"


def steps_of(run):
    [process] = layout.processes(run.directory)
    return [record.number for record in read_records(process) if isinstance(record, Step)]


def patchable():
    owners = (torch, torch.nn.Module, torch.optim.Optimizer, torch.autograd, torch.amp.GradScaler, torch.nn.utils)
    hooks = torch.optim.Optimizer.profile_hook_step.__globals__
    functions = [{name: each for name, each in vars(owner).items() if type(each) is type(loop)} for owner in owners]
    return functions, len(hooks["_global_optimizer_pre_hooks"]), len(hooks["_global_optimizer_post_hooks"])


@pytest.mark.parametrize("name", LOOPS)
def test_whole_steps_are_watched_and_every_patch_goes(name, post):
    setup, body, first = LOOPS[name]
    plain = post(loop(setup, body), {})
    before = patchable()

    run = post(loop(setup, body), {5: "attach", 12: "detach"})

    assert run.scope["result"] == plain.scope["result"]
    assert steps_of(run) == list(range(first, first + 7))
    assert (run.report.ended, patchable(), torch.overrides._get_current_function_mode_stack()) == (True, before, [])
    run.assert_quiet()


@pytest.mark.parametrize("name", LOOPS)
def test_a_fault_in_the_very_first_step_gets_its_line(name, post):
    setup, body, first = LOOPS[name]
    post(loop(setup, body), {5: "attach", 8: "detach"}, bad=6).assert_blames("forward", first)


def test_updates_by_hand(post):
    source = loop("", BY_HAND)
    run = post(source, {5: "attach", 12: "detach"})
    assert (run.scope["result"], steps_of(run)) == (post(source, {}).scope["result"], list(range(7)))
    post(source, {5: "attach", 12: "detach"}, bad=9).assert_blames("forward", 2)


def test_inference(post):
    run = post(loop("", "with torch.no_grad(): loss_at(step)"), {5: "attach", 12: "detach"})
    assert (run.report.inference, run.report.ended, run.report.steps > 10) == (True, True, True)


@pytest.mark.slow
def test_before_any_training_the_first_step_is_watched_too(scripts, shell):
    """In a process of its own, which has built no graph yet."""
    source = """
    import os, threading, time
    from probe_lsp.capture import lifecycle
    from probe_lsp.options import Options
    from probe_lsp.trace import mailbox
    letter = mailbox.Letter(time.time_ns(), "attach", Options(run=os.path.abspath("run"), attached=True).to_json())
    mailbox.send(os.getpid(), letter)
    threading.Thread(target=lifecycle.letters.answer, args=(letter.sent,), daemon=True).start()
    while not mailbox.read(os.getpid(), mailbox.Reply, letter.sent): time.sleep(0.01)
    model = nn.Linear(2, 2)
    loss = torch.compile(lambda x: (model(x) - 99).sqrt().sum(), backend="eager")
    loss(torch.ones(2)).backward()
    """
    result = shell("python", scripts.write(source))
    assert "error[nonfinite-forward] train.py:12:32  step 0" in result.stderr


def test_a_detach_withdraws_an_attach_that_is_still_waiting(post):
    before = patchable()
    run = post("POST(1); POST(2)\n" + loop(*LOOPS["adam"][:2]), {1: "attach", 2: "detach"})
    assert (run.directory.exists(), patchable()) == (False, before)


def test_a_program_that_starts_probe_itself_gets_its_own_run(post, scripts):
    own = f"\nimport probe_lsp\nwith probe_lsp.watch({str(scripts.folder / 'own')!r}) as own: loss_at(0).backward()"
    run = post(loop(*LOOPS["adam"][:2]) + own, {5: "attach"})
    assert (run.report.ended, Run(layout.find_run(scripts.folder / "own")).report().steps) == (True, 1)
