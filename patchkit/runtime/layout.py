"""Finding a loaded model's projections and their roles from the data flow of a forward pass, for any architecture.

An MLP output is a projection that writes to the residual stream, and whose input at each position is a nonlinear
function of other projections of its layer at that position alone. Attention, convolutions and recurrences read other
positions, so their output projections do not qualify.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from patchkit.patch.edits import AddRows, Edit, LowRank
from patchkit.runtime.loading import LanguageModel
from patchkit.runtime.projections import Projection, ProjectionRole, get_expert_matrices
from patchkit.runtime.stored_edits import EditTranslator
from patchkit.runtime.tracing import TRACE_TOKEN_COUNT, Product, Trace, trace_model


@dataclass(frozen=True)
class Layout:
    """The projections of the language model's layers, in the order in which they run.

    Routers, embeddings, the output head and the vision or audio towers are not among them.
    """

    projections: Sequence[Projection]
    _translator: EditTranslator

    @property
    def layer_count(self) -> int:
        return max((projection.layer + 1 for projection in self.projections), default=0)

    def find_projections(self, role: ProjectionRole | None = None) -> list[Projection]:
        """Return the projections that a patch can edit, with `role` or with any role."""
        return [
            projection
            for projection in self.projections
            if role in (None, projection.role) and self.is_editable(projection.parameter_name)
        ]

    def is_editable(self, parameter_name: str) -> bool:
        return self._translator.is_editable(parameter_name)

    def get_tensor_names(self, projection: Projection) -> list[str]:
        """Return the canonical names of the checkpoint tensors that `projection.parameter` is loaded from."""
        return self._translator.get_stored_names(projection.parameter_name)

    def convert_edits(self, edits: Iterable[AddRows | LowRank]) -> list[Edit]:
        """Convert edits that a `Projection` has built to edits of the checkpoint's tensors."""
        return self._translator.convert_edits(edits)


_layouts: WeakKeyDictionary[LanguageModel, Layout] = WeakKeyDictionary()


def get_layout(lm: LanguageModel) -> Layout:
    """Return the layout of `lm`. The first call runs a forward pass, so make it before registering hooks."""
    if lm not in _layouts:
        _layouts[lm] = Layout(list(_find_projections(lm)), EditTranslator(lm.model, lm.checkpoint.base))
    return _layouts[lm]


def _find_projections(lm: LanguageModel) -> Iterator[Projection]:
    names = {id(parameter): name for name, parameter in lm.model.named_parameters()}
    # Special tokens, such as padding and image placeholders, are at either end of a vocabulary.
    first_token = len(lm.model.get_input_embeddings().weight) // 2
    input_ids = torch.arange(first_token, first_token + TRACE_TOKEN_COUNT, device=lm.device)[None]
    with trace_model(lm.model, input_ids) as trace:
        products = _select_products(trace, names)
        roles = _assign_roles(trace, products, lm.config.hidden_size)
        post_norms = _find_post_norms(trace)
    # A stack that is multiplied one expert at a time has a product for each expert.
    first_products: dict[int, Product] = {}
    for product in products:
        first_product = first_products.setdefault(id(product.parameter), product)
        if product in roles and first_product not in roles:
            first_products[id(product.parameter)] = product
    for product in first_products.values():
        role = roles.get(product, ProjectionRole.OTHER)
        expert_count = _count_experts(product)
        matrices = get_expert_matrices(product.parameter, expert_count)
        for expert in range(expert_count) if product.is_stacked else [None]:
            yield Projection(
                names[id(product.parameter)],
                product.parameter,
                product.module,
                product.layer,
                role,
                is_transposed=product.weight.stride()[-2:] != matrices.stride()[-2:],
                expert=expert,
                expert_count=expert_count,
                post_norm=post_norms.get(product) if role is ProjectionRole.MLP_OUTPUT else None,
            )


def _count_experts(product: Product) -> int:
    return product.parameter.numel() // product.weight.shape[-2:].numel()


def _select_products(trace: Trace, names: dict[int, str]) -> list[Product]:
    """Return the products that a gradient of the logits reaches, without routers and scalar gates."""
    consumers = [trace.logits, *(product.inputs for product in trace.products)]
    used_products = {source for tensor in consumers for source in trace.find_sources(tensor)}
    expert_counts = {(product.layer, _count_experts(product)) for product in trace.products if product.is_stacked}
    routers = {
        source
        for weights in trace.routing_weights
        for source in trace.find_sources(weights)
        if source and (source.layer, source.weight.shape[-2]) in expert_counts and not source.is_stacked
    }
    return [
        product
        for product in trace.products
        if product in used_products
        and product not in routers
        and "router" not in names[id(product.parameter)]
        and min(product.weight.shape[-2:]) > 1
    ]


def _assign_roles(trace: Trace, products: Sequence[Product], hidden_size: int) -> dict[Product, ProjectionRole]:
    """Return the role of each product that is part of an MLP."""
    residual_writers = set(trace.find_sources(trace.logits))
    roles: dict[Product, ProjectionRole] = {}
    for product in products:
        # Experts may write to a latent space, which another projection maps to the residual stream.
        if not (product.is_stacked or (product in residual_writers and len(product.weight) == hidden_size)):
            continue
        sources = _find_local_sources(trace, product.inputs, product.layer)
        if sources and _is_nonlinear(product, sources) and _is_position_wise(product, sources):
            roles |= dict.fromkeys(sources, ProjectionRole.MLP_INPUT)
            roles[product] = ProjectionRole.MLP_OUTPUT
    return roles


def _find_local_sources(trace: Trace, tensor: Tensor, layer: int) -> list[Product]:
    """Return the sources of `tensor`, or an empty list if it reads the residual stream."""
    sources = []
    for source in trace.find_sources(tensor):
        if source is None or source.layer != layer:
            return []
        sources.append(source)
    return sources


def _is_nonlinear(product: Product, sources: Iterable[Product]) -> bool:
    """Whether there is an activation before `product`. A low-rank factorization has none."""
    return not any(
        source.outputs.shape == product.inputs.shape and torch.equal(source.outputs, product.inputs)
        for source in sources
    )


def _is_position_wise(product: Product, sources: Sequence[Product]) -> bool:
    """Whether the last input vector of `product` depends on at most one output vector of each source."""
    rows = product.inputs.flatten(0, -2)
    if not len(rows):
        return False
    # Unequal weights, since a normalization can make the plain sum constant.
    weights = torch.arange(1, rows.shape[1] + 1, device=rows.device) / rows.shape[1]
    gradients = torch.autograd.grad(
        (rows[-1] * weights).sum(), [source.outputs for source in sources], retain_graph=True, allow_unused=True
    )
    return all(gradient is None or gradient.ne(0).any(-1).sum() <= 1 for gradient in gradients)


def _find_post_norms(trace: Trace) -> dict[Product, nn.Module]:
    """Return, for each product, the first norm that reads its output before it is added to the residual stream."""
    post_norms: dict[Product, nn.Module] = {}
    for norm, inputs in trace.norm_inputs:
        nearest_source = next(trace.find_sources(inputs), None)
        for source in _find_local_sources(trace, inputs, nearest_source.layer) if nearest_source else ():
            if source.weight.shape[-2] == inputs.shape[-1]:
                post_norms.setdefault(source, norm)
    return post_norms
