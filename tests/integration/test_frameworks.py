"""Pretrained distilgpt2 under the Hugging Face Trainer and in `generate`, and a Lightning module."""

from pathlib import Path

import pytest

TRAINER = """
import hashlib, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
del model.transformer.h[{layers}:]
model.resize_token_embeddings({vocabulary})
class Surge(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        # This layer's weights become so large that the variance in the layer norm after it overflows.
        model.transformer.h[-1].mlp.c_fc.weight.data *= 1e20 if state.global_step == {bad} else 1
tokens = torch.randint({vocabulary}, (64, 8))
arguments = transformers.TrainingArguments(
    {folder!r}, max_steps={steps}, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    gradient_checkpointing=True, gradient_checkpointing_kwargs=dict(use_reentrant={reentrant}),
    save_steps={steps}, report_to=[], disable_tqdm=True, use_cpu=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=[dict(input_ids=t, labels=t) for t in tokens], callbacks=[Surge()])
trainer.train()  # culprit
"""


def trainer(folder, steps, bad=None, reentrant=False, layers=2, vocabulary=512):
    return TRAINER.format(
        folder=str(folder), steps=steps, bad=bad, reentrant=reentrant, layers=layers, vocabulary=vocabulary
    )


# The slow variants use the whole model; the others keep two of its layers and a small vocabulary.
WHOLE = pytest.param({"layers": 6, "vocabulary": 50257}, marks=pytest.mark.slow, id="whole")


@pytest.mark.parametrize("size", [{}, WHOLE])
@pytest.mark.parametrize(("deep", "reentrant"), [("never", False), ("auto", True), ("always", False)])
def test_the_trainer_is_quiet_and_its_checkpoint_bit_identical(deep, reentrant, size, scripts, tmp_path):
    run = scripts.watched(trainer(tmp_path / "watched", 5, reentrant=reentrant, **size), deep)
    scripts.plain(trainer(tmp_path / "plain", 5, reentrant=reentrant, **size))

    run.assert_quiet()
    assert run.report.steps == 5
    for name in ("model.safetensors", "optimizer.pt", "rng_state.pth"):
        ours, theirs = (tmp_path / each / "checkpoint-5" / name for each in ("watched", "plain"))
        assert ours.read_bytes() == theirs.read_bytes(), name


@pytest.mark.parametrize("size", [{}, WHOLE])
def test_a_late_fault_is_found_inside_transformers(size, scripts, tmp_path):
    run = scripts.watched(trainer(tmp_path / "out", 103, bad=101, **size), "auto")

    [finding] = run.findings
    assert (finding.step, finding.location.text) == (101, "trainer.train()  # culprit")
    assert (finding.module, finding.op) == ("transformer.ln_f", "layer_norm")
    assert Path(finding.library.file).parts[-2:] == ("gpt2", "modeling_gpt2.py")
    assert (
        finding.library.text[finding.library.column - 1 : finding.library.end_column - 1] == "self.ln_f(hidden_states)"
    )
    assert finding.related[0].location == finding.library
    assert finding.what.startswith("in transformers/models/gpt2/modeling_gpt2.py:")


GENERATE = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(DEVICE)
class Gate(nn.Module):
    def forward(self, positions):
        return original(positions) + 0 * torch.log({limit} - positions.float())[..., None]  # culprit
original, model.transformer.wpe = model.transformer.wpe, Gate()
print(model.generate(torch.tensor([[464, 3290, 318]]), max_new_tokens=12, do_sample=False, pad_token_id=0).tolist())
"""


def test_generate(anywhere):
    healthy = anywhere.watched(GENERATE.format(limit=99), "auto")
    healthy.assert_quiet()
    assert (healthy.report.steps, healthy.stdout) == (12, anywhere.plain(GENERATE.format(limit=99)).stdout)

    faulty = anywhere.watched(GENERATE.format(limit=9.5))
    faulty.assert_blames("forward", 8, "went down to -0.5")
    assert faulty.stdout == anywhere.plain(GENERATE.format(limit=9.5)).stdout


LIGHTNING = """
import lightning
class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.BatchNorm1d(16), nn.Linear(16, 1))

    def training_step(self, batch, index):
        x, y = batch
        error = (self.net(x) - y).square().mean() * (self.global_step != {bad})
        loss = error.sqrt()  # culprit
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("validation", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(160, 4), torch.randn(160, 1)), 4, True)
model = Regressor()
lightning.Trainer(
    max_steps=110, accumulate_grad_batches=2, gradient_clip_val=1, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False, accelerator="cpu",
).fit(model, data, data)
print({{name: each.tolist() for name, each in model.state_dict().items()}}, torch.rand(1))
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("deep", ["never", "auto", "always"])
def test_lightning(deep, scripts):
    healthy = scripts.watched(LIGHTNING.format(bad=None), deep)
    healthy.assert_quiet()
    assert (healthy.report.steps, healthy.stdout) == (110, scripts.plain(LIGHTNING.format(bad=None)).stdout)

    scripts.watched(LIGHTNING.format(bad=105), deep).assert_blames("backward", 105, "sqrt")
