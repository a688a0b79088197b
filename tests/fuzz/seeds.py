"""Small valid inputs for each fuzzer to start from. support.h says how an input is cut into parts."""

import base64
import io
import json
import math
import re
import struct

import gguf
import numpy as np
from PIL import Image
from sentencepiece.sentencepiece_model_pb2 import ModelProto

TEXT = "<s> ab  Ba 12 é中\n\U0001f600 [SEP]b, aé́</s>"
PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "Ġ", "ab", "▁ab", "##b", "<0x0A>", "1", "é"]
MERGES = ["a b", "▁ ab"]


def join(*parts):
    return b"\0".join((part if isinstance(part, str) else json.dumps(part)).encode() for part in parts)


def charsmap():
    """A double array with one rule: B becomes b."""
    units = [0] * 256
    units[ord("B")] = 1 << 10 | 0x100 | ord("B")
    units[ord("B") ^ 1] = 1 << 31
    return struct.pack("<257I", 4 * 256, *units) + b"b\0"


def gguf_seeds(scratch):
    vocabularies = {"llama": "llama", "qwen3": "gpt2", "gpt2": "gpt2", "bert": "bert", "t5": "t5"}
    vocabularies |= {
        "qwen2": "gemma4",
        "qwen35": "gpt2",
        "lfm2": "gpt2",
        "gpt-oss": "gpt2",
        "qwen3moe": "gpt2",
    }
    mixtures = "gpt-oss", "qwen3moe"
    recurrent = {
        "qwen35": {"ssm.conv_kernel": 2, "ssm.state_size": 1, "ssm.group_count": 2, "ssm.time_step_rank": 4}
        | {"ssm.inner_size": 4, "nextn_predict_layers": 1},
        "lfm2": {"shortconv.l_cache": 2, "attention.head_count_kv": 2},
    }
    formats = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S MXFP4 F16 BF16"
    sizes = "context_length embedding_length block_count feed_forward_length attention.head_count"
    sizes += " attention.key_length attention.relative_buckets_count pooling_type"
    for index, name in enumerate(formats.split()):
        family, model = list(vocabularies.items())[index % len(vocabularies)]
        writer = gguf.GGUFWriter(scratch, family)
        for key, size in (dict.fromkeys(sizes.split(), 2) | recurrent.get(family, {})).items():
            writer.add_uint32(f"{family}.{key}", size)
        for key in (
            "attention.layer_norm_rms_epsilon",
            "attention.layer_norm_epsilon",
            "rope.scaling.factor",
        ):
            writer.add_float32(f"{family}.{key}", 0.5)
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre(["gpt-2", "qwen2", "tekken"][index % 3])
        writer.add_token_list(PIECES)
        if index % 4 == 0:
            record = {"added_tokens": [{"id": 4, "content": "a", "lstrip": True}], "ignore_merges": True}
            writer.add_string("plancha.tokenizer", json.dumps(record))
        writer.add_token_types([2, 3, 3] + [1] * (len(PIECES) - 3))
        writer.add_token_scores([-float(id) for id in range(len(PIECES))])
        writer.add_token_merges(MERGES)
        writer.add_bos_token_id(1)
        writer.add_add_bos_token(True)
        if model == "t5":
            writer.add_precompiled_charsmap(charsmap())
        writer.add_tensor("token_embd.weight", np.ones((len(PIECES), 2), np.float32))
        names = {"gpt2": "blk.0.attn_qkv", "t5": "enc.blk.0.attn_q", "qwen35": "blk.0.ssm_out"}
        layer = names.get(family, "blk.0.attn_q")
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor(
            f"{layer}.weight", np.ones((4, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), raw_dtype=kind
        )
        if family in mixtures:
            writer.add_expert_count(2)
            writer.add_expert_used_count(1)
            for part in "gate", "up", "down":
                blocks = np.ones((2, 1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
                writer.add_tensor(f"blk.0.ffn_{part}_exps.weight", blocks, raw_dtype=kind)
                writer.add_tensor(f"blk.0.ffn_{part}_exps.bias", np.ones((2, 1), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield scratch.read_bytes()


def safetensors_seeds(_):
    header = {"__metadata__": {"format": "pt"}}
    for index, (dtype, shape) in enumerate({"F32": [2, 1], "F16": [4], "BF16": [1, 2, 2], "I64": []}.items()):
        header[f"{dtype}.position_ids"] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [8 * index, 8 * index + 8],
        }
    yield join(header, "x" * 32)
    yield struct.pack("<Q", len(join(header))) + join(header) + b"x" * 32


def scheme_seeds(_):
    def seed(method, layer, **settings):
        header, data = {}, b""
        for name, (dtype, shape, *content) in layer.items():
            filler = content[0] if content else b"!"
            size = math.prod(shape) * int(re.findall(r"\d+", dtype)[0]) // 8
            header[f"layer.{name}"] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [len(data), len(data) + size],
            }
            data += filler * (size // len(filler))
        return join({"quantization_config": {"quant_method": method, **settings}}, header, "") + data

    zeros = {"qzeros": ("I32", [1, 1]), "scales": ("F16", [1, 8])}
    yield seed("awq", {"qweight": ("I32", [128, 1])} | zeros)
    yield seed("gptq", {"qweight": ("I32", [4, 8]), "g_idx": ("I32", [32], b"\0")} | zeros, bits=4)
    yield seed(
        "fp8",
        {"weight": ("F8_E4M3", [3, 128]), "weight_scale_inv": ("F32", [2, 1])},
        weight_block_size=[2, 128],
    )
    yield seed(
        "modelopt",
        {"weight": ("U8", [1, 128]), "weight_scale": ("F8_E4M3", [1, 16]), "weight_scale_2": ("F32", [])},
    )
    yield seed("mxfp4", {"up_proj_blocks": ("U8", [2, 2, 1, 16]), "up_proj_scales": ("U8", [2, 2, 1])})
    yield seed("fp8", {"up_proj": ("F8_E4M3", [2, 1, 128]), "up_proj_scale_inv": ("F32", [2, 1, 1])})
    packed = {"weight_packed": ("I32", [2, 3]), "weight_shape": ("I64", [2], struct.pack("<2q", 2, 32))}
    scales = {"weight_scale": ("F16", [2, 2]), "weight_zero_point": ("I32", [1, 2])}
    yield seed("compressed-tensors", packed | scales, config_groups={"a": {"weights": {"group_size": 16}}})


def tokenizer_seeds(_):
    def step(type, **settings):
        return {"type": type, **settings}

    ids = {piece: id for id, piece in enumerate(PIECES)}
    flags = {"special": True, "lstrip": True, "rstrip": True, "single_word": True, "normalized": True}
    added = [{"id": 1, "content": "<s>", "special": True}, {"id": 13, "content": "[SEP]", **flags}]
    metaspace = step("Metaspace", replacement="▁", prepend_scheme="first", split=True)
    replace = step("Replace", pattern={"String": "▁"}, content=" ")
    split = step("Split", pattern={"Regex": r"\p{N}{1,3}|\s+(?!\S)|\w"}, behavior="Contiguous", invert=False)
    layout = [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 1}}]
    template = step("TemplateProcessing", single=layout, pair=layout, special_tokens={"s": {"ids": [1]}})
    pipelines = {
        "GPT2": (
            step("BPE", vocab=ids, merges=MERGES, ignore_merges=False),
            [step("NFC"), step("Strip", strip_left=True, strip_right=True)],
            [split, step("Digits", individual_digits=True), step("ByteLevel", add_prefix_space=True)],
            [step("ByteLevel")],
            step("RobertaProcessing", cls=["<s>", 1], sep=["</s>", 2]),
        ),
        "Llama": (
            step("BPE", vocab=ids, merges=[["a", "b"]], unk_token="<unk>", byte_fallback=True, fuse_unk=True),
            [step("Prepend", prepend="▁"), replace],
            [metaspace],
            [replace, step("ByteFallback"), step("Fuse"), step("Strip", content=" ", start=1, stop=0)],
            template,
        ),
        "Bert": (
            step("WordPiece", vocab=ids, unk_token="<unk>", max_input_chars_per_word=9),
            [step("BertNormalizer", lowercase=True), step("NFKD"), step("StripAccents")],
            [step("BertPreTokenizer"), step("Whitespace"), step("Punctuation", behavior="MergedWithNext")],
            [step("WordPiece", prefix="##", cleanup=True)],
            step("BertProcessing", cls=["<s>", 1], sep=["</s>", 2]),
        ),
        "T5": (
            step("Unigram", vocab=[[piece, -id] for piece, id in ids.items()], unk_id=0, byte_fallback=True),
            [
                step("Precompiled", precompiled_charsmap=base64.b64encode(charsmap()).decode()),
                step("Lowercase"),
            ],
            [step("WhitespaceSplit"), metaspace],
            [metaspace],
            template,
        ),
    }
    for name, (model, normalizers, pre_tokenizers, decoders, post_processor) in pipelines.items():
        whole = {
            "model": model,
            "added_tokens": added,
            "normalizer": step("Sequence", normalizers=normalizers),
            "pre_tokenizer": step("Sequence", pretokenizers=pre_tokenizers),
            "decoder": step("Sequence", decoders=decoders),
            "post_processor": post_processor,
        }
        settings = {"tokenizer_class": f"{name}Tokenizer", "eos_token": "</s>", "model_max_length": 9}
        settings |= {"clean_up_tokenization_spaces": True, "chat_template": [{"name": "a", "template": "b"}]}
        yield join(whole, "", "", "", "", "", "", "", TEXT)
        yield join(whole, settings | {"added_tokens_decoder": {"13": added[1]}}, "", "", "", "", "", "", TEXT)
        vocabulary = ("\n".join(PIECES), "", "") if name == "Bert" else ("", ids, "\n".join(MERGES))
        yield join("", settings, {"additional_special_tokens": added}, {"Ba": 14}, *vocabulary, "", TEXT)
    tekken = {
        "config": {"pattern": r"\w+|\s", "default_num_special_tokens": 3},
        "vocab": [{"token_bytes": base64.b64encode(piece.encode()).decode()} for piece in PIECES[3:]],
        "special_tokens": [{"rank": 0, "token_str": "<s>"}],
    }
    yield join(*[""] * 7, tekken, TEXT)


def sentencepiece_seeds(_):
    for index in range(5):
        model = ModelProto()
        for id, piece in enumerate(PIECES):
            model.pieces.add(piece=piece, score=-id, type={0: 2, 1: 3, 2: 3, 9: 4, 10: 6}.get(id, 1))
        model.trainer_spec.model_type = 2 if index < 3 else 1
        model.trainer_spec.byte_fallback = True
        model.normalizer_spec.precompiled_charsmap = charsmap()
        yield bytes([index]) + model.SerializeToString()


def template_seeds(_):
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": '{"x": [1.5, null]}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": " Hé\n"}]},
        {"role": "assistant", "content": "a</think>b", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": call["id"]},
    ]
    parameters = {"properties": {"x": {"$ref": "#/$defs/x"}, "y": {}}, "$defs": {"x": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    loop = "{%- for m in messages if m.role %}{{ loop.index0 ~ m['content']|trim }}{% else %}-{% endfor -%}"
    expressions = [
        "tools|tojson(indent=2)",
        "messages[::-1]|map(attribute='role')|join(', ')|upper|replace('U', 'é')|indent(2)",
        "messages|selectattr('role', 'equalto', 'user')|list|length * 3 // 2 % 5 ** 2 - 1.5 / 2",
        "messages[1].content.split('</think>')[-1].strip('b ').startswith(('a', 'b'))",
        "{'a': [1, (2,)], 'b': none}|dictsort|first|string ~ range(1, 9, 2)|reject('odd')|list",
        "x|default('%s' % 1) if x is not defined and 'a' in 'ab' else raise_exception('no')",
        "'{}'.format(1) + strftime_now('%d %b') + 'ab' * 3 + '12'|int|float|string",
    ]
    for expression in expressions:
        yield join("{{ " + expression + " }}", messages, tools, "auto", "text")
    statements = "{% set s = namespace(a=1) %}{% macro f(x, y=2) %}{{ x }}{% endmacro %}{# note #}"
    statements += "{% for k, v in messages[0].items() %}{% set s.a = f(k) %}{% if v %}{% break %}{% endif %}"
    statements += (
        "{% endfor %}{% set t %}a{% endset %}{% filter trim %} b{% endfilter %}{% raw %}{{{% endraw %}"
    )
    yield join(statements, messages, "", "auto", "")
    named = '{"name": "f", "arguments": {"x": 1}}'
    replies = {
        '<think><tool_call>"arguments"': f"<think>a</think><tool_call>{named}</tool_call>```json\n{named}```",
        '<|start_header_id|>"parameters": ': '{"name": "f", "parameters": {"x": "\\""}}',
        "[TOOL_CALLS]": f"[TOOL_CALLS][{named}, {named}]",
        "[TOOL_CALLS][ARGS]": '[TOOL_CALLS]f[ARGS]{"x": 1}',
        "<think><tool_call><function=<parameter=": "<think><tool_call>\n<function=f>\n<parameter=x>\n1\n"
        "</parameter>\n<parameter=y>\n['a', None]\n</parameter>\n</function>\n</tool_call>",
        "<|tool_call>": '<|tool_call>call:f{x:1,y:{a b:[<|"|>c<|"|>]}}<tool_call|>',
        "<|channel|><|message|>": "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}',
        "<atem:invoke<|eom|>": ' to=f<|message|><atem:function_calls><atem:invoke name="f">'
        '<atem:parameter name="x">1</atem:parameter></atem:invoke></atem:function_calls>',
        "List of tools: <|im_start|>": "<|tool_call_start|>[f(x=True, y='\\''), f()]<|tool_call_end|>",
        "<|tool|><|/tool|>": f"functools[{named}]",
        ">>>all": 'all\na>>>f\n{"x": 1}',
    }
    for markers, reply in replies.items():
        for choice in ("auto", "required"):
            yield join(loop + "{{ tools }}" + markers, messages, tools, choice, reply)


def schema_seeds(_):
    tagged = [{"type": "object", "properties": {"t": {"const": tag}}, "required": ["t"]} for tag in "ab"]
    schemas = [
        {"type": "object"},
        {"type": "string", "pattern": r"^(?:a|[^\d\u00e9-中]){1,3}\.?$|\W+.*"},
        {"items": {"type": "string", "format": "date-time"}},
        {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        {"type": "integer", "minimum": -12, "exclusiveMaximum": 1000},
        {"format": "duration", "pattern": "H", "minLength": 5, "maxLength": 9},
        {"items": {"multipleOf": 0.25, "minimum": 0, "maximum": 1}, "uniqueItems": True, "minItems": 2},
        {"patternProperties": {"^a": {"type": "null"}, "b$": {}}, "minProperties": 2, "maxProperties": 3},
        {"propertyNames": {"enum": ["a", "é"]}, "additionalProperties": {"uniqueItems": True}},
        {"type": "number", "exclusiveMinimum": 0.25, "maximum": 7.5},
        {"prefixItems": [{"type": "boolean"}], "items": {"$ref": "#"}, "minItems": 0, "maxItems": 3},
        {
            "properties": {"a": {"enum": [1, "é", [2]]}, 'b"': True},
            "required": ["c"],
            "additionalProperties": {},
        },
        {"anyOf": [{"$ref": "#/$defs/x"}, {"allOf": [tagged[0], False]}], "$defs": {"x": {"oneOf": tagged}}},
    ]
    yield from map(join, schemas)
    yield rb"/(a|[^b-d]\d){2,40}\n?|x+y"


def hub_name_seeds(_):
    page, files = "https://huggingface.co/owner/model", ["m-Q8_0.gguf", "Q4_K_M/m-00001-of-00002.gguf"]
    endings = ["", "/tree/refs%2Fpr%2F1", f"/blob/main/{files[1]}?download=true", "?show_file_info=m.gguf#x"]
    for name in ["gpt2@main", "hf.co/owner/model:q8_0", *(page + ending for ending in endings)]:
        yield join(name, *files)


def image_seeds(_):
    exif = Image.Exif()
    exif[0x112] = 6
    yield exif.tobytes()
    picture = Image.fromarray(np.arange(9 * 17 * 4, dtype=np.uint8).reshape(9, 17, 4))
    for kind, mode in ("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGBA"):
        picture.convert(mode).save(file := io.BytesIO(), kind, exif=exif, progressive=mode == "CMYK")
        yield file.getvalue()
    yield b"data:image/webp;base64," + base64.encodebytes(file.getvalue())


SEEDS = {
    "gguf": gguf_seeds,
    "safetensors": safetensors_seeds,
    "scheme": scheme_seeds,
    "tokenizer": tokenizer_seeds,
    "sentencepiece": sentencepiece_seeds,
    "template": template_seeds,
    "schema": schema_seeds,
    "image": image_seeds,
    "hub_name": hub_name_seeds,
}
