import copy

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForSequenceClassification

import lmcredit as lc

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def judge(tiny_model, tmp_path, device):
    """Saves a classifier whose tokenizer adds a start token. Gives the reward and a plain pass."""

    def make(config, label=None, template=True):
        tokenizer = copy.deepcopy(tiny_model().tokenizer)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<|start|> $A", special_tokens=[("<|start|>", 1)]
        )
        tokenizer.chat_template = tokenizer.chat_template if template else None
        model = AutoModelForSequenceClassification.from_config(config).eval()
        model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)

        def plain(text):
            ids = tokenizer.encode(text, add_special_tokens=False)
            return model(torch.tensor([ids])).logits[0].tolist()

        return lc.classifier_reward(tmp_path, label, device=device), plain

    return make


def test_a_regression_is_not_squashed(judge, tiny_model):
    config = tiny_model("bert", num_labels=2, problem_type="regression").lm.config
    reward, plain = judge(config, "LABEL_1")
    expected = [plain("<|start|>" + text)[1] for text in ("Hi", "A longer one")]
    assert reward(["Hi", "A longer one"]) == pytest.approx(expected, abs=1e-4)


def test_a_text_gets_one_start_token(judge, tiny_model):
    reward, plain = judge(tiny_model(num_labels=1).lm.config)
    assert reward(["Hi", "<|start|>Hi"]) == pytest.approx(plain("<|start|>Hi") * 2, abs=1e-4)


@pytest.mark.parametrize("template", [True, False])
def test_a_chat_goes_through_the_reward_models_template(judge, tiny_model, template):
    model = tiny_model(num_labels=1)
    reward, plain = judge(model.lm.config, template=template)
    episodes = model.sample([CHAT, "Plain"], 3, 1, columns={"answer": [1, 2]}, seed=0)
    reply, text = episodes.texts
    whole = f"<|start|>user\nHi<|end|>\n<|start|>assistant\n{reply}<|end|>\n"
    expected = plain(whole if template else "<|start|>" + reply) + plain("<|start|>" + text)
    paid = lc.token_rewards(episodes, reward, on_truncation="end")
    assert paid.scores.tolist() == pytest.approx(expected, abs=1e-4)


def test_a_model_that_also_reads_images(judge, tiny_model):
    text = tiny_model("gemma3_text", head_dim=8).lm.config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 16, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4, num_labels=1
    )
    reward, plain = judge(config)
    expected = plain("<|start|>Hi") + plain("<|start|>A longer one")
    assert reward(["Hi", "A longer one"]) == pytest.approx(expected, abs=1e-4)
