"""For speed.py: the library functions that no command wraps, and the plain baselines of the jobs on files.

Each function imports what it needs and sets up, and returns the call that is timed. It runs in a directory of inputs.
"""

import json
import sys
import time
from pathlib import Path


def load_patch():
    from patchkit import load

    return lambda: load("adapter")


def load_model():
    from transformers import AutoModelForCausalLM

    from patchkit import load_model

    AutoModelForCausalLM.from_pretrained("base")  # Imports the model's code, here as for the baseline.
    return lambda: load_model("adapter", "base")


def apply_temporarily():
    from transformers import AutoModelForCausalLM

    import patchkit

    model = AutoModelForCausalLM.from_pretrained("base")
    patch = patchkit.load("adapter")
    applied = patchkit.applied  # Imports its module.

    def call():
        with applied(model, patch):
            pass

    return call


def load_with_peft():
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained("base")
    return lambda: PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter").merge_and_unload()


def merge_and_unmerge_with_peft():
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter")
    return lambda: (model.merge_adapter(), model.unmerge_adapter())


def read_tensors():
    from safetensors.numpy import load_file

    return lambda: load_file("adapter/adapter_model.safetensors")


def copy_tensors():
    from safetensors.numpy import load_file, save_file

    return lambda: save_file(load_file("rows/edits.safetensors"), "work/rows.safetensors")


def find_changed_rows():
    import ml_dtypes  # noqa: F401 (gives NumPy bf16)
    from safetensors.numpy import load_file

    def call():
        base, edited = (load_file(f"{name}/model.safetensors") for name in ("base", "edited"))
        return {name: (edited[name] != values).any(-1) for name, values in base.items()}

    return call


def compute_dense_norms():
    import numpy as np

    factors = read_tensors()()
    pairs = [(factors[name.replace("lora_A", "lora_B")], a) for name, a in factors.items() if "lora_A" in name]
    return lambda: [np.linalg.norm(b @ a) for b, a in pairs]


def hash_base():
    import hashlib

    return lambda: hashlib.file_digest(Path("base/model.safetensors").open("rb"), "sha256")


def render_card():
    """What a plain upload does before it sends anything: make a card, and hash the files."""
    from huggingface_hub import CommitOperationAdd, ModelCard, ModelCardData

    files = [path for path in Path("imported").iterdir() if path.is_file()]
    return lambda: (ModelCard.from_template(ModelCardData()), [CommitOperationAdd(path.name, path) for path in files])


def generate_key():
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    return lambda: Path("work/key").write_bytes(Ed25519PrivateKey.generate().private_bytes_raw())


if __name__ == "__main__":
    call = globals()[sys.argv[1]]()
    start = time.perf_counter()
    call()
    Path("work/report.json").write_text(json.dumps({"function_seconds": round(time.perf_counter() - start, 5)}))
