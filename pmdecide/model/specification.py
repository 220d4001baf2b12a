"""A model's likelihood and priors as lines of text, for the methods section of a report.

PyMC's own printout gives a Gamma's rate as "f()" and names no parameter, so no reader could tell
which prior was used.
"""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.transforms import Ordered
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorType

from pmdecide.display.content import Specification
from pmdecide.model.graph.function import evaluate
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor
from pmdecide.model.resolve import given_or_context, is_bambi, pymc_model

MOST_LINES, MOST_NUMBERS, LONGEST, DEEPEST = 40, 9, 160, 12
"""What a reader can take in. A longer expression is given as a function of what it reads."""

_SUM, _PRODUCT, _POWER, _ATOM = range(4)
_INFIX = {
    "Add": (" + ", _SUM),
    "Sub": (" - ", _SUM),
    "Mul": (" * ", _PRODUCT),
    "TrueDiv": (" / ", _PRODUCT),
    "Dot": (" @ ", _PRODUCT),
    "Pow": ("^", _POWER),
}
_SYMBOLIC = {
    "AR": ("rho", "sigma", "init_dist", "steps"),
    "Censored": ("dist", "lower", "upper"),
    "RandomWalk": ("init_dist", "innovation_dist", "steps"),
    "ZeroSumNormal": ("sigma", "shape"),
    "_lkjcholeskycov": ("n", "eta", "sd_dist"),
}
"""The parameters of the distributions that have no `logp` of their own to name them."""

_UNSEEN = {
    *("Alloc", "Cast", "Identity", "SpecifyShape", "ViewOp", "CheckParameterValue"),
    *("TensorFromXTensor", "XTensorFromTensor"),
}


def specification(given: Any, instead: Mapping[str, str] | None = None) -> Specification:
    """Of a PyMC or Bambi model, with its data as they are now.

    `instead` says what became of each variable whose written prior or value played no part.
    """
    model = pymc_model(given := given_or_context(given))
    with GRAPH_LOCK:
        writer = _Writer(model, instead or {})
        data = [_value(model.rvs_to_values[rv]) for rv in model.observed_RVs]
        sizes = [values.size for values in data if values is not None]
        likelihood = _lines(model.observed_RVs, writer.distribution)
        priors = _lines(model.free_RVs, writer.distribution)
        potentials = _lines(model.potentials, writer.potential)
        definitions = tuple(writer.definitions())
    if is_bambi(given):
        about = f"Bambi, {given.family.name}" + ", centred predictors" * given.center_predictors
        likelihood = (f"{given.formula.main}  ({about})", *likelihood)
    return Specification(likelihood, priors, (*potentials, *definitions), int(sum(sizes)))


def sampling_model(model: Any, fixed: Iterable[str] = ()) -> Specification:
    """Of a model whose data are all simulated, so that it has no observations."""
    instead = dict.fromkeys(fixed, "fixed at each point of the grid")
    return replace(specification(model, instead), observations=0)


def _lines(variables: list[Any], write: Any) -> tuple[str, ...]:
    hidden = len(variables) - MOST_LINES
    return (*map(write, variables[:MOST_LINES]), *[f"… and {hidden:,} more"] * (hidden > 0))


def _parameter_names(kind: type) -> tuple[str, ...]:
    """Those of the distribution's `logp`, which are the ones in the graph: a Gamma has a scale."""
    for family in vars(pm.distributions).values():
        if getattr(family, "rv_type", None) is kind and hasattr(family, "logp"):
            return tuple(inspect.signature(family.logp).parameters)[1:]
    return ()


def _value(variable: Any) -> np.ndarray | None:
    """None where a user's own operation fails: a description must not stop the call."""
    try:
        return np.asarray(evaluate([as_tensor(variable)])[0])
    except Exception:
        return None


def _numbers(values: Any) -> str:
    if not isinstance(values, np.ndarray | np.generic) or values.dtype.kind not in "biuf":
        return "data"
    flat = np.ravel(values).astype(float)
    if flat.size and (flat == flat[0]).all():
        return f"{flat[0]:.6g}"
    if flat.size <= MOST_NUMBERS:
        return _nested(np.squeeze(values).astype(float))
    return f"<{' × '.join(f'{size:,}' for size in np.shape(values))} values>"


def _nested(values: np.ndarray) -> str:
    return f"[{', '.join(map(_nested, values))}]" if values.ndim else f"{values:.6g}"


class _Writer:
    """Writes expressions down to the model's named variables, and remembers those that it met."""

    def __init__(self, model: Any, instead: Mapping[str, str]) -> None:
        self._model, self._named, self._instead = model, set(model.named_vars.values()), instead
        self._met: list[Any] = []
        self._written: dict[Any, tuple[str, int]] = {}

    def distribution(self, rv: Any) -> str:
        dims = self._model.named_vars_to_dims.get(rv.name) or ()
        index = f"[{', '.join(map(str, dims))}]" if dims and all(dims) else ""
        if rv.name in self._instead:
            return f"{rv.name}{index}: {self._instead[rv.name]}"
        transform = self._model.rvs_to_transforms.get(rv)
        steps = getattr(transform, "transform_list", [transform])
        is_ordered = any(isinstance(step, Ordered) for step in steps)
        return f"{rv.name}{index} ~ {self._body(rv, 0)[0]}" + ", ordered" * is_ordered

    def potential(self, term: Any) -> str:
        return f"log density += {self._body(term, 0)[0]}  (the Potential {term.name})"

    def definitions(self) -> Iterator[str]:
        """Of the Deterministics and the data that were met. Writing one may meet more."""
        for position, variable in enumerate(self._met):
            if position == MOST_LINES:
                yield "… and more"
                return
            if variable.name in self._instead:
                yield f"{variable.name}: {self._instead[variable.name]}"
            else:
                yield f"{variable.name} = {self._body(variable, 0)[0]}"

    def _name(self, variable: Any) -> str:
        if variable not in self._met and variable not in self._model.basic_RVs:
            self._met.append(variable)
        return str(variable.name)

    def _text(self, variable: Any, depth: int, least: int = _SUM) -> str:
        if variable in self._named:
            return self._name(variable)
        text, binding = self._body(variable, depth + 1)
        return text if binding >= least else f"({text})"

    def _body(self, variable: Any, depth: int) -> tuple[str, int]:
        """The text, and how tightly its outermost operator binds."""
        if variable not in self._written:
            self._written[variable] = self._write(variable, depth)
        return self._written[variable]

    def _write(self, variable: Any, depth: int) -> tuple[str, int]:
        if hasattr(variable.tag, "described"):  # By the code of ours that built it.
            return variable.tag.described, _ATOM
        node = variable.owner
        if node is None:
            is_constant = isinstance(variable, Constant)
            text = _numbers(variable.data if is_constant else variable.get_value(borrow=True))
            return text, _SUM if text.startswith("-") else _ATOM
        if isinstance(node.op, MeasurableOp):
            return self._family(node, depth), _ATOM
        sources = [v for v in ancestors(node.inputs, self._named) if self._is_source(v)]
        if not sources:
            text = _numbers(_value(variable))
            return text, _SUM if text.startswith("-") else _ATOM
        found = self._operation(node, depth) if depth < DEEPEST else None
        # Two unnamed functions would look like the same one.
        if found and len(found[0]) <= LONGEST and len(re.findall(r"\bf\(", found[0])) < 2:
            return found
        names = [self._name(v) for v in sources[::-1] if v in self._named]
        return f"f({', '.join([*names[:MOST_NUMBERS], *'…' * (len(names) > MOST_NUMBERS)])})", _ATOM

    def _is_source(self, variable: Any) -> bool:
        return variable in self._named or isinstance(
            getattr(variable.owner, "op", None), MeasurableOp
        )

    def _operation(self, node: Any, depth: int) -> tuple[str, int] | None:
        op, inputs = getattr(node.op, "core_op", node.op), node.inputs
        is_elementwise = type(op).__name__ in ("Elemwise", "XElemwise")
        name = type(op.scalar_op if is_elementwise else op).__name__
        if name in _UNSEEN or (name == "DimShuffle" and list(op.shuffle) == sorted(op.shuffle)):
            if inputs[0] in self._named:
                return self._name(inputs[0]), _ATOM
            return self._body(inputs[0], depth)
        if name in ("Add", "Mul"):
            neutral = "0" if name == "Add" else "1"
            inputs = [v for v in inputs if not self._is_just(v, neutral)] or inputs
        if name in _INFIX:
            sign, binding = _INFIX[name]
            first = self._text(inputs[0], depth, binding + (name == "Pow"))
            rest = (self._text(v, depth, binding + (name != "Add")) for v in inputs[1:])
            return sign.join([first, *rest]), binding
        if name == "Neg":
            return "-" + self._text(inputs[0], depth, _PRODUCT), _SUM
        if name in ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1") and _has_no_slice(node):
            return self._indexed(inputs[0], inputs[1:], depth), _ATOM
        if name == "MakeVector":
            return f"[{self._each(inputs, depth)}]", _ATOM
        return (f"{name.lower()}({self._each(inputs, depth)})", _ATOM) if is_elementwise else None

    def _indexed(self, variable: Any, indices: list[Any], depth: int) -> str:
        """An unnamed array of positions is called after the dimension that it picks from."""
        texts = [self._text(index, depth) for index in indices]
        dims = self._model.named_vars_to_dims.get(variable.name, ())
        for i, dim in enumerate(dims[: len(texts)]):
            if dim and texts[i].startswith("<"):
                texts[i] = dim
        return f"{self._text(variable, depth, _ATOM)}[{', '.join(texts)}]"

    def _is_just(self, variable: Any, number: str) -> bool:
        has_source = any(map(self._is_source, ancestors([variable], self._named)))
        return not has_source and self._body(variable, 0)[0] == number

    def _each(self, variables: Iterable[Any], depth: int) -> str:
        return ", ".join(self._text(variable, depth) for variable in variables)

    def _family(self, node: Any, depth: int) -> str:
        op = node.op
        family = getattr(op, "_print_name", (type(op).__name__,))[0]
        if hasattr(op, "dist_params") and getattr(op, "extended_signature", True):
            parameters = op.dist_params(node)
        else:
            parameters = [v for v in node.inputs if isinstance(v.type, TensorType)]
        texts = [self._text(v, depth) for v in parameters]
        names = _parameter_names(type(getattr(op, "core_op", op)))
        if base := getattr(op, "base_rv_op", None):  # Truncated
            texts, names = texts[1:], (*_parameter_names(type(base)), "lower", "upper")
        names = _SYMBOLIC.get(family, names)
        if len(names) == len(texts):
            texts = [f"{name}={text}" for name, text in zip(names, texts, strict=True)]
        return f"{family}({', '.join(texts)})"


def _has_no_slice(node: Any) -> bool:
    has_slice = any(isinstance(index, slice) for index in getattr(node.op, "idx_list", ()))
    return not has_slice and all(hasattr(v.type, "dtype") for v in node.inputs)
