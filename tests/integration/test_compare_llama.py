"""A small Hugging Face Llama under the default settings: what must stay quiet, and what must be found on its line."""

import pytest
from comparing import (
    assert_agree,
    edited,
    line_of,
    recorded,
    warnings_between,
)
from scripting import Scripts

LLAMA = """
import transformers
from transformers.models.llama import modeling_llama
def attention(module, query, key, value, attention_mask, scaling, **_):
    key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
    scores = query @ key.transpose(2, 3) * scaling
    scores = scores.masked_fill(torch.ones(16, 16, dtype=torch.bool).triu(1), -math.inf)
    weights = scores.softmax(dim=-1)
    return (weights @ value).transpose(1, 2), weights
class Norm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
class Mlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
transformers.AttentionInterface.register("written_out", attention)
config = transformers.LlamaConfig(vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, attn_implementation="written_out")
model = transformers.LlamaForCausalLM(config)
last = model.model.layers[1]
last.input_layernorm.__class__, last.mlp.__class__ = Norm, Mlp
weight = last.self_attn.o_proj.weight
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
data = torch.randint(96, (64, 16))
order = list(range(16))
for step in range(3):
    batch = data[4 * order[step] : 4 * order[step] + 4]
    with torch.autocast("cpu", torch.bfloat16, enabled=False):
        loss = model(batch, labels=batch).loss
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""
EAGER = ('attn_implementation="written_out"', 'attn_implementation="eager"')
SDPA = ('attn_implementation="written_out"', 'attn_implementation="sdpa"')
BF16 = ("enabled=False", "enabled=True")
PLANTED = {
    "eps": ("+ 1e-6", "+ 1e-5", "call", "1e-05 where the reference has 1e-06"),
    "scale": ("3) * scaling", "3) * scaling * 1.1", "call", "this run calls mul"),
    "no scale": ("3) * scaling", "3)", "call", "the reference calls mul"),
    "mask": ("triu(1)", "triu(2)", "call", "triu was given 2.0"),
    "softmax axis": ("dim=-1)", "dim=-2)", "call", "dim=-2"),
    "activation": ("F.silu(", "F.gelu(", "call", "calls gelu where the reference calls silu"),
    "swapped weights": (
        "self.gate_proj(x)) * self.up_proj",
        "self.up_proj(x)) * self.gate_proj",
        "call",
        "other tensors",
    ),
    "transposed weight": (
        "o_proj.weight",
        "o_proj.weight; weight.data = weight.data.T.contiguous()",
        "weights",
        "o_proj",
    ),
    "batch order": ("list(range(16))", "list(range(16))[::-1]", "inputs", "the data"),
    "rows of a batch": ("+ 4]", "+ 4].flip(0)", "inputs", "flip"),
    "labels": ("labels=batch", "labels=batch.roll(1, 1)", "inputs", "roll"),
    "detach": ("x.square()", "x.detach().square()", "call", "gradient"),
    "learning rate": ("lr=1e-3", "lr=2e-3", "settings", "lr is 0.002, and 0.001 in the reference"),
    "clipping": ("(), 1.0)", "(), 0.1)", "update", "as the optimizer steps"),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    scripts, runs = Scripts(tmp_path_factory.mktemp("llama"), "cpu"), {}

    def run(*edits):
        if edits not in runs:
            runs[edits] = recorded(scripts, LLAMA, *edits)
        return runs[edits]

    return run


def test_the_same_run_twice_agrees_exactly(llama):
    comparison = assert_agree(llama(EAGER), llama(EAGER, ("import transformers", "\n\nimport transformers")), 3)
    assert (comparison.is_exact, comparison.report.findings) == (True, [])


@pytest.mark.parametrize(
    ("edits", "largest"), [((EAGER, BF16), 0.05), ((SDPA,), 1e-4), ((), 1e-4), ((SDPA, BF16), 0.05)]
)
def test_another_precision_or_attention_kernel_gives_no_warning(edits, largest, llama):
    assert assert_agree(llama(EAGER), llama(*edits), 3).worst < largest


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_change_is_the_only_warning_and_on_its_line(name, llama):
    old, new, rule, saying = PLANTED[name]
    [finding] = warnings_between(llama(), llama((old, new)))
    assert (finding.rule, finding.location.line, finding.step) == (f"compare-{rule}", line_of(LLAMA, old), 0)
    assert saying in finding.what


@pytest.mark.parametrize("name", ["eps", "mask", "no scale", "transposed weight"])
def test_it_is_found_when_only_the_target_is_in_bfloat16(name, llama):
    old, new, *_ = PLANTED[name]
    assert warnings_between(llama(), llama((old, new), BF16))[0].location.line == line_of(LLAMA, old)


def test_a_change_that_shows_in_the_library_names_that_line_and_the_edit(llama):
    edit = ("vocab_size=96", "vocab_size=96, rms_norm_eps=1e-5")
    [finding] = warnings_between(llama(EAGER), llama(EAGER, edit))
    assert (finding.location.line, finding.module) == (line_of(LLAMA, "loss = model"), "model.layers.0.input_layernorm")
    in_library, config = (each.location for each in finding.related)
    assert "self.variance_epsilon" in in_library.text
    assert config.line == line_of(edited(LLAMA, edit), "rms_norm_eps")


def test_attention_kernels_that_differ_only_in_rows_of_padding_give_no_warning(llama):
    padded = "attention_mask=(torch.arange(16) > 4).expand(4, 16), labels=batch.where(torch.arange(16) > 5, -100)"
    assert_agree(llama(EAGER, ("labels=batch", padded)), llama(SDPA, ("labels=batch", padded)), 3)
