import copy
import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, EncoderDecoderCache, StaticCache, WhisperForConditionalGeneration
from transformers.generation import WhisperTimeStampLogitsProcessor

from optimum_gaudi import adapt_transformers_to_gaudi, restore_transformers
from optimum_gaudi.compat import CACHE_FIELD
from optimum_gaudi.models.whisper import generation
from optimum_gaudi.models.whisper.decoding.rules import Rules

from ..helpers import assert_close, gradients
from ..whisper import END, FIRST_TIMESTAMP, NOISE, features, stock_whisper, whisper_batch, whisper_pair, without_padding

every_attention = pytest.mark.parametrize("attention", ["eager", "sdpa", "gaudi_fused_sdpa"])
every_cache = pytest.mark.parametrize("kind", ["dynamic", "static"])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_outputs_loss_and_gradients_are_stocks(checkpointed):
    batch, results = whisper_batch([9, 4, 0]), []
    for model in whisper_pair(attn_implementation="eager"):
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        output = model.train()(**batch, output_hidden_states=True, output_attentions=True, use_cache=False)
        output.loss.backward()
        results.append((dict(output), gradients(model)))
    assert_close(*results, 3e-4)


def test_it_compiles_as_one_graph_with_all_its_randomness():
    torch.compiler.reset()
    ours, batch = whisper_pair(**NOISE)[1].train(), whisper_batch([9, 4])
    batch["attention_mask"], before = torch.arange(100) < torch.tensor([[100], [40]]), batch["input_features"].clone()
    compiled, heard = torch.compile(ours, backend="aot_eager", fullgraph=True), []
    assert len({compiled(**batch).loss.item() for _ in range(4)}) == 4
    ours.model.encoder.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0] == 0))
    ours(**batch)
    masked_frames = heard[0].all(1)
    assert masked_frames[1, :40].any() and not masked_frames[1, 40:].any() and heard[0].all(2).any()
    assert torch.equal(batch["input_features"], before)


def test_the_adapter_loads_it_and_stock_loads_what_it_saves(tmp_path):
    stock, batch = stock_whisper(), whisper_batch([5])
    stock.save_pretrained(tmp_path / "a")
    adapt_transformers_to_gaudi()
    ours = WhisperForConditionalGeneration.from_pretrained(tmp_path / "a", attn_implementation="gaudi_fused_sdpa")
    ours.generate(features(1))
    copy.deepcopy(ours).save_pretrained(tmp_path / "b")
    restore_transformers()
    again, report = WhisperForConditionalGeneration.from_pretrained(tmp_path / "b", output_loading_info=True)
    assert not any(report.values()) and type(ours) is not type(again)
    assert_close([ours(**batch).loss, again(**batch).loss], [stock(**batch).loss] * 2)


class Session:
    """Feeds an adapted model piece by piece, beside stock's single pass."""

    def __init__(self, kind, attention, rows=2):
        self.stock, self.ours = whisper_pair()
        self.ours.set_attn_implementation(attention)
        self.audio, self.tokens, own = features(rows), torch.randint(3, 256, (rows, 21)), DynamicCache()
        if kind == "static":
            sized = "max_batch_size" in inspect.getsource(StaticCache) and not hasattr(
                StaticCache, "early_initialization"
            )
            own = StaticCache(config=self.ours.config, max_cache_len=30, **{"max_batch_size": rows} if sized else {})
        self.cache = EncoderDecoderCache(own, DynamicCache())

    @torch.no_grad()
    def feed(self, tokens, **options):
        return self.ours(self.audio, decoder_input_ids=tokens, **{CACHE_FIELD: self.cache}, **options).logits

    def one_pass(self, tokens, **options):
        return self.stock(self.audio[: len(tokens)], decoder_input_ids=tokens, use_cache=False, **options).logits

    def roll_back(self, tokens, to):
        own = self.cache.self_attention_cache
        if isinstance(own, DynamicCache) or getattr(own.layers[0], "is_croppable", False):
            own.crop(-tokens)
        else:  # These count the entries that are not zero.
            for layer in own.layers:
                layer.keys[:, :, to:] = 0


@every_cache
@every_attention
def test_4_tokens_on_17_cached_equal_one_pass_over_21_also_after_a_rollback(kind, attention):
    session, masks = Session(kind, attention), []
    session.ours.model.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: masks.append(inputs[1].shape))
    session.feed(session.tokens[:, :17])
    assert_close(session.feed(session.tokens[:, 17:]), session.one_pass(session.tokens)[:, 17:])
    assert masks[-1] == (1, 1, 4, 30 if kind == "static" else 21)
    session.roll_back(6, to=15)
    other = torch.cat([session.tokens[:, :15], session.tokens[:, :4]], dim=1)
    assert_close(session.feed(other[:, 15:]), session.one_pass(other)[:, 15:])


@every_cache
@every_attention
def test_a_padding_mask_combines_with_it(kind, attention):
    session = Session(kind, attention)
    mask = (torch.arange(21) >= torch.tensor([[5], [0]])).long()
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    session.feed(session.tokens[:, :17], decoder_attention_mask=mask[:, :17], decoder_position_ids=positions[:, :17])
    logits = session.feed(session.tokens[:, 17:], decoder_attention_mask=mask, decoder_position_ids=positions[:, 17:])
    assert_close(logits[:1], session.one_pass(session.tokens[:1, 5:])[:, -4:])
    assert_close(logits[1], session.one_pass(session.tokens)[1, 17:])


@every_cache
@every_attention
@pytest.mark.parametrize("additive", [False, True])
def test_a_4d_mask_with_a_shared_prefix_equals_the_separate_sequences(kind, attention, additive):
    session = Session(kind, attention, rows=1)
    prefix, endings = session.tokens[:, :5], session.tokens[:, 5:11]
    session.feed(prefix)
    mask = torch.zeros(1, 1, 6, 30 if kind == "static" else 11, dtype=torch.bool)
    mask[..., :5], mask[..., 5:11] = True, torch.block_diag(*[torch.ones(3, 3).tril()] * 2).bool()
    mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min) if additive else mask
    logits = session.feed(endings, decoder_attention_mask=mask, decoder_position_ids=torch.tensor([[5, 6, 7] * 2]))
    alone = [session.one_pass(torch.cat([prefix, ending], dim=1))[:, 5:] for ending in endings.chunk(2, dim=1)]
    assert_close(logits, torch.cat(alone, dim=1))


@pytest.mark.parametrize(
    "options",
    [
        *({}, {"language": "german"}, {"task": "translate"}, {"max_new_tokens": 7}, {"max_length": 9, "num_beams": 1}),
        *({"num_beams": 2}, {"num_beams": 5, "language": "de", "max_new_tokens": 12}),
    ],
    ids=str,
)
def test_batched_greedy_and_beam_tokens_are_stocks_on_each_clip_alone(options):
    (stock, ours), audio = whisper_pair(), features(12)
    expected = [without_padding(stock.generate(clip[None], **options))[0] for clip in audio]
    assert without_padding(ours.generate(audio.flip(0), **options)) == expected[::-1]
    assert without_padding(tokens := ours.generate(audio, **options)) == expected  # In the first call's buffers.
    assert torch.equal(tokens, stock.generate(audio, **options))
    assert ours.static_decoder.counts.steps > 0
    assert options or len({len(row) for row in without_padding(tokens)}) > 2


@given(st.lists(st.sampled_from([5, 9, "time"]), max_size=6), st.integers(0, 999), st.floats(-4, 4))
def test_the_timestamp_rules_choose_as_stocks_processor_does(kinds, seed, lean):
    config = RULES_CONFIG
    written = [FIRST_TIMESTAMP + 3 * index if kind == "time" else kind for index, kind in enumerate(kinds)]
    logits = torch.randn(1, FIRST_TIMESTAMP + 51, generator=torch.Generator().manual_seed(seed))
    logits[:, FIRST_TIMESTAMP:] += lean
    rules = Rules(config, logits.shape[1], range(FIRST_TIMESTAMP, logits.shape[1]), logits.device)
    rules.load(config)
    expected = WhisperTimeStampLogitsProcessor(config, begin_index=1)(torch.tensor([[END + 1, *written]]), logits)
    history = [[-1, -1, *written][-2:], [max(written, default=-1)], [len(written)], [True], [0]]
    assert_close(rules.allowed(logits, *(torch.tensor([each]) for each in history)).softmax(-1), expected.softmax(-1))


RULES_CONFIG = stock_whisper().generation_config
RULES_CONFIG.suppress_tokens = RULES_CONFIG.begin_suppress_tokens = None


@pytest.mark.parametrize(
    "options",
    [
        {"length_penalty": 2.0, "num_beams": 3},
        {"early_stopping": True, "num_beams": 3},
        {"do_sample": True, "temperature": 0.7},
        {"assistant_model": None},
        {"repetition_penalty": 2.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_decode_give_stocks_results_and_say_that_they_are_not_static(options, caplog):
    generation._say_once.cache_clear()
    results = []
    for model, helper in zip(whisper_pair(), whisper_pair(seed=1), strict=True):
        torch.manual_seed(0)
        helped = {"assistant_model": helper} if "assistant_model" in options else {}
        results.append(model.generate(features(1 if helped else 3), language="en", **options | helped))
    assert torch.equal(*results)
    assert f"With {next(iter(options))}, generate uses transformers' loop, which is not static" in caplog.text
