"""Inferring from a base's tensor names what transformers calls its linear layers and expert stacks, for PEFT."""

import re
from collections import defaultdict

from patchkit.checkpoint import architectures
from patchkit.checkpoint.placement import Placement
from patchkit.patch.identity import HEADS
from patchkit.patch.manifest import Base

# transformers stacks the experts' projections into these parameters, which it registers in this order.
EXPERT_STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_PROJECTION_ALIASES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_STACK_ALIASES = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "experts.fc1.weight": "experts.gate_up_proj",
    "experts.fc2.weight": "experts.down_proj",
}
_EXPERT_WEIGHT = re.compile(r"(?P<module>.+\.experts)\.(?P<expert>\d+)\.(?P<projection>\w+)\.weight")
_LAYER_TENSOR = re.compile(r"(?P<parent>(?:\w+\.)*?)(?:h|layers|blocks)\.\d+\..+")
# Matrices in a layer whose modules are not linear layers: routers, lookup tables and grouped norms.
_NON_LINEAR_MEMBER = re.compile(r"(?:^|\.)(?:gate|router(?:\.\w+)?|\w*(?:embed|norm)\w*|experts\.\d+\.\w+)\.weight$")
_OTHER_MODALITY = re.compile(r"[^.]*(?:vision|visual|audio|image|multi_modal|projector|aligner|connector)")


class ModuleNames:
    """The names in a loaded model of the tensors in the language model of `base`."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._is_multimodal = any(map(_OTHER_MODALITY.match, base.tensors))
        self._renames_mixture = any(".block_sparse_moe.experts.0." in name for name in base.tensors)

    def find_linear_module(self, tensor: str) -> str | None:
        """Return the linear layer that has `tensor` as its weight. None if there is none, or its name is unknown."""
        info = self._base.tensors.get(tensor)
        if info is None or len(info.shape) != 2 or not tensor.endswith(".weight") or _NON_LINEAR_MEMBER.search(tensor):
            return None
        if tensor == "lm_head.weight" and self._base.model_type not in architectures.RENAMED_MODEL_TYPES:
            is_nested = self._base.model_type in architectures.NESTED_CAUSAL_MODEL_TYPES
            return "language_model.lm_head" if is_nested else "lm_head"
        return self._convert_name(tensor).removesuffix(".weight") if self.is_name_known(tensor) else None

    def find_vocabulary_module(self, tensor: str) -> str | None:
        """Return the module of the embedding or the head `tensor`. An embedding has the layers' prefix."""
        if tensor in HEADS:
            # transformers loads GPT-NeoX's embed_out as lm_head.
            return "lm_head" if tensor == "embed_out.weight" else self.find_linear_module(tensor)
        if tensor.startswith("backbone."):
            return self._convert_name(tensor).removesuffix(".weight")
        for name in filter(self.is_name_known, self._base.tensors):
            converted_name = self._convert_name(name)
            if converted_name.endswith(name):
                return converted_name.removesuffix(name) + tensor.removesuffix(".weight")
        return None

    def group_expert_placements(self) -> dict[str, dict[str, Placement]]:
        """Return, for each loaded stack of experts, the placement of every stored tensor in it."""
        stacks: dict[str, dict[str, Placement]] = {}
        experts: defaultdict[str, defaultdict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
        for name, info in self._base.tensors.items():
            key = self._convert_name(name)
            match = _EXPERT_WEIGHT.fullmatch(key)
            if match and len(info.shape) == 2:
                projection = _PROJECTION_ALIASES.get(match["projection"], match["projection"])
                experts[match["module"]][projection][int(match["expert"])] = name
            elif len(info.shape) == 3:
                for alias, stack in _STACK_ALIASES.items():
                    key = re.sub(rf"(?<!experts\.){re.escape(alias)}$", stack, key)
                if key.endswith(tuple(f".experts.{stack}" for stack in EXPERT_STACKS)):
                    stacks[key] = {name: self._place_stack(key, info.shape)}
        for module, projections in experts.items():
            parts = {stack: [projections[stack]] for stack in EXPERT_STACKS if stack in projections}
            if {"gate_proj", "up_proj"} <= parts.keys():
                parts["gate_up_proj"] = parts.pop("gate_proj") + parts.pop("up_proj")
            for stack, names_by_part in parts.items():
                stacks[f"{module}.{stack}"] = self._place_experts(f"{module}.{stack}", names_by_part)
        return stacks

    def _place_stack(self, key: str, shape: tuple[int, ...]) -> Placement:
        if self._base.model_type in architectures.TRANSPOSED_STORAGE_MODEL_TYPES:
            hidden_sizes = [info.shape[-1] for name, info in self._base.tensors.items() if name == "norm.weight"]
            if shape[1 if key.endswith("down_proj") else 2] not in hidden_sizes:
                loaded_shape = (shape[0], shape[2], shape[1])
                return Placement(key, loaded_shape, tuple(map(range, loaded_shape)), (0, 2, 1))
        return Placement.from_shape(key, shape)

    def _place_experts(self, key: str, names_by_part: list[dict[int, str]]) -> dict[str, Placement]:
        """Each of `names_by_part` maps experts to tensors. The parts' rows are concatenated."""
        height, width = self._base.tensors[next(iter(names_by_part[0].values()))].shape
        shape = (len(names_by_part[0]), len(names_by_part) * height, width)
        return {
            name: Placement(
                key, shape, (range(expert, expert + 1), range(part * height, (part + 1) * height), range(width)), (1, 2)
            )
            for part, names in enumerate(names_by_part)
            for expert, name in names.items()
        }

    def is_name_known(self, tensor: str) -> bool:
        """Whether `tensor` is in a layer of the language model, in a model type that transformers does not rename."""
        match = _LAYER_TENSOR.fullmatch(tensor)
        if match is None or self._base.model_type in architectures.RENAMED_MODEL_TYPES:
            return False
        return match["parent"] in ("", "text_model." if self._is_multimodal else "decoder.", "backbone.")

    def _convert_name(self, tensor: str) -> str:
        model_type = self._base.model_type
        if self._renames_mixture:
            tensor = tensor.replace(".block_sparse_moe.", ".mlp.")
        if tensor.startswith("backbone."):
            return tensor.replace("backbone.", "model.", 1) if model_type == "nemotron_h" else tensor
        if model_type in architectures.NESTED_CAUSAL_MODEL_TYPES:
            return f"language_model.model.{tensor}"
        if tensor.startswith(("h.", "blocks.")):
            return f"transformer.{tensor}"
        if "embed_in.weight" in self._base.tensors:
            return f"gpt_neox.{tensor}"
        is_multimodal = self._is_multimodal or model_type in architectures.OPTIONAL_MODALITY_MODEL_TYPES
        if is_multimodal and tensor.startswith("layers."):
            return f"model.language_model.{tensor}"
        return f"model.{tensor}"
