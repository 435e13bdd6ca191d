"""Checkpoints that follow a script, since small models call no tool unasked."""

import itertools

import torch
import transformers

from support.models import make_model, save_tokenizer

# A chat in Qwen's manner. Each answer begins with a cue, which is the first of CUES that the message before it holds.
_TEMPLATE = r"""
{%- macro cue(before, thinks) -%}
<{{ CUES | select('in', before.content) | first | default('hello') }}{{ '' if thinks else ' at once' }}>
{%- endmacro -%}
{{ tools | tojson }}
{%- for one in messages if one.role == 'assistant' or one.content %}
{%- if one.role == 'assistant' %}
{%- if not loop.first %}{{ cue(loop.previtem, one.reasoning_content or enable_thinking is not false) }}{% endif %}
{%- if one.reasoning_content %}{{ '<think>\n' + one.reasoning_content + '\n</think>\n\n' }}{% endif %}
{{- one.content }}
{%- for call in one.tool_calls %}
{{- '\n' if one.content or not loop.first }}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}<end>
{%- else %}[{{ one.role }}]{{ one.content }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ cue(messages[-1], enable_thinking is not false) }}{% endif %}""".lstrip()


def save_scripted_model(folder, template, scripts, max_length=4096):
    """Its layers add nothing, so each token predicts the one after it in a script. `<end>` is its EOS."""
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pieces = list(dict.fromkeys(itertools.chain(*scripts)))
    tokenizer.add_tokens(pieces)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    model = make_model(max_position_embeddings=max_length, vocab_size=max(len(tokenizer), 331), **sizes)
    ids = tokenizer.convert_tokens_to_ids
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.ndim == 1)
        for place, piece in enumerate(pieces):
            model.model.embed_tokens.weight[ids(piece), place] = 1
        for piece, following in itertools.chain(*map(itertools.pairwise, scripts)):
            model.lm_head.weight[ids(following), pieces.index(piece)] = 5
    model.save_pretrained(folder)
    return str(folder)


def save_agent_model(folder, answers, max_length):
    """A model that gives the answer, in pieces, whose key is in the last message, or else the one under "hello".

    An answer's first piece may be its reasoning, which is left out when thinking is off. No two answers share a piece.
    """
    scripts = []
    for cue, pieces in answers.items():
        scripts += [[f"<{cue}>", *pieces], [f"<{cue} at once>", pieces[pieces[0].startswith("<think>")]]]
    return save_scripted_model(folder, _TEMPLATE.replace("CUES", repr(list(answers))), scripts, max_length)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, arguments):
    """A call's markup around its arguments, which are JSON text."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
