"""Two hundred steps of real models on real text: no warning, but for the one that pure bfloat16 weights earn."""

import pytest

pytestmark = pytest.mark.slow

TEXT = """
import pydoc_data.topics, transformers
text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:60000]
def batch(ids, rows, length):
    return torch.stack([ids[start : start + length] for start in torch.randint(len(ids) - length, (rows,)).tolist()])
def tokens(name):
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
"""
LOOP = """
model.train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate, fused=True)
for step in range(200):
    loss = compute()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LLAMA = """
config = transformers.LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=176, num_hidden_layers=4, num_attention_heads=4)
model, rate, ids = transformers.LlamaForCausalLM(config).to({dtype}), 1e-3, torch.tensor(list(text.encode()))
def compute():
    x = batch(ids, 4, 32)
    with torch.autocast("cpu", torch.bfloat16, enabled={autocast}):
        return model(x, labels=x).loss
"""
HEALTHY = {
    "llama": LLAMA.format(dtype="torch.float32", autocast=False),
    "llama-autocast": LLAMA.format(dtype="torch.float32", autocast=True),
    "distilgpt2": """
name, rate = "distilbert/distilgpt2", 5e-5
model, ids = transformers.AutoModelForCausalLM.from_pretrained(name), tokens(name)
compute = lambda: model(x := batch(ids, 1, 16), labels=x).loss
""",
    "t5-small": """
name, rate = "google-t5/t5-small", 3e-4
model, ids = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), tokens(name)
compute = lambda: model((x := batch(ids, 2, 12))[:, :8], labels=x[:, 8:].contiguous()).loss
""",
    "bert-lora": """
import peft
name, rate = "google-bert/bert-base-uncased", 5e-4
model, ids = transformers.AutoModelForSequenceClassification.from_pretrained(name), tokens(name)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4))
compute = lambda: model(x := batch(ids, 2, 8), labels=(x[:, 0] > 2100).long()).loss
""",
    "resnet-50": """
name, rate = "microsoft/resnet-50", 1e-4
model = transformers.AutoModelForImageClassification.from_pretrained(name, num_labels=4, ignore_mismatched_sizes=True)
patterns = F.interpolate(torch.randn(4, 3, 6, 6), 48, mode="bilinear")
compute = lambda: model(patterns[y := torch.randint(4, (2,))] + 0.3 * torch.randn(2, 3, 48, 48), labels=y).loss
""",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name, scripts):
    run = scripts.watched(TEXT + HEALTHY[name] + LOOP, "auto")
    run.assert_quiet()
    assert run.report.steps == 200


def test_llama_with_bfloat16_weights_loses_its_updates(scripts):
    [found] = scripts.watched(TEXT + LLAMA.format(dtype="torch.bfloat16", autocast=False) + LOOP, "auto").findings
    assert (found.rule, found.location.text.split()[0]) == ("lost-update", "optimizer")
    assert "layernorm.weight" in found.what
