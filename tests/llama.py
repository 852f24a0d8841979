"""A real provider for the tests: llama.cpp's server, with a small public model that is converted on first use."""

import contextlib
import json
import os
import time
from pathlib import Path

import gguf
import httpx
import numpy as np
from filelock import FileLock
from huggingface_hub import cached_assets_path, hf_hub_download
from langchain_core.messages import convert_to_openai_messages
from langchain_openai import ChatOpenAI

from .servers import require, serving, unavailable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCES = ("config.json", "tokenizer.json", "model.safetensors")
# The model's own format, but as strict as the templates of Gemma and Mistral.
TEMPLATE = """
{%- set next = namespace(role="user") -%}
{%- for message in messages -%}
    {%- if not (message.role == "tool" or message.tool_calls or (loop.first and message.role == "system")) -%}
        {%- if message.role != next.role -%}{{- raise_exception("The roles must take turns.") -}}{%- endif -%}
        {%- set next.role = "assistant" if message.role == "user" else "user" -%}
    {%- endif -%}
    {{- "<|im_start|>" + message.role + "\\n" + (message.content or "") + "<|im_end|>\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "<|im_start|>assistant\\n" -}}{%- endif -%}
"""
# Options that settle how long an answer is. What the model says by itself differs from one processor to the next.
BRIEF = {"grammar": 'root ::= "Noted" (" " [a-z]{2,8}){2} "."'}
ENDLESS = {"ignore_eos": True}


class Server:
    """It has one slot, so it answers one request at a time, and its cache holds the last one."""

    def __init__(self, client):
        self.client = client

    def model(self, length=BRIEF):
        """As a user would make it, with no word about the window."""
        url = str(self.client.base_url.join("/v1"))
        return ChatOpenAI(model="smol", base_url=url, api_key="none", temperature=0, extra_body=length)

    def fits_template(self, messages):
        """The server's check of a request, without the cost of an answer."""
        request = {"messages": convert_to_openai_messages(messages)}
        return self.client.post("/apply-template", json=request).is_success

    def wait_until_idle(self):
        """Returns how many tokens it wrote for the last request."""
        _wait_for(lambda: not self.client.get("/slots").json()[0]["is_processing"])
        return self.client.get("/slots").json()[0]["next_token"][0]["n_decoded"]


@contextlib.contextmanager
def server(window):
    """Yield a `Server` that refuses requests of more than `window` tokens."""
    require("llama-server")
    folder = cached_assets_path("compacting_saver")
    with FileLock(folder / "lock"):  # another test process may be converting it
        model = _model_in(folder)
    # One thread, since threads that wait for each other crawl when other tests share the cores.
    options = f"-c {window} --parallel 1 --cache-ram 0 --threads 1 --offline --host 127.0.0.1 --port {{port}}"
    options += " --flash-attn off --cache-type-k f32 --cache-type-v f32"  # much faster on short turns
    env = os.environ | {"LLAMA_ARG_CHAT_TEMPLATE": TEMPLATE}
    with (
        serving(f"llama-server --model {model.name} {options}", folder, env) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):
        _wait_for(lambda: client.get("/health").is_success)
        yield Server(client)


def _wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "llama-server is still busy"
        time.sleep(0.1)


def _model_in(folder):
    """The model's file. Change its name when `_convert` changes, since it outlives the checkout."""
    path = folder / "smollm2-135m-instruct-q8.gguf"
    if not path.exists():
        try:
            sources = [Path(hf_hub_download(MODEL, name)) for name in SOURCES]
        except Exception as error:
            unavailable(f"llama-server IS NOT TESTED: {MODEL} could not be downloaded ({type(error).__name__})")
        _convert(*sources, target=path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return path


def _convert(config_file, tokenizer_file, weights_file, target):
    config, writer = json.loads(config_file.read_bytes()), gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, json.loads(tokenizer_file.read_bytes()), config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in _tensors(weights_file):
        if "q_proj" in name or "k_proj" in name:  # llama.cpp wants the two halves of each head's rows interleaved
            order = np.arange(len(weights)).reshape(-1, 2, head // 2).transpose(0, 2, 1)
            weights = weights[order.ravel()]
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, tokenizer, config):
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(file):
    """Read a safetensors file of bfloat16. NumPy lacks that type, which is the upper half of a float32."""
    with file.open("rb") as stream:
        index = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = np.memmap(file, "<u2", "r", offset=stream.tell())
    index.pop("__metadata__", None)
    for name, entry in index.items():
        start, end = (offset // 2 for offset in entry["data_offsets"])
        yield name, (data[start:end].astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
