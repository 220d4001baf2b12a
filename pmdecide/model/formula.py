"""A formula and a data frame, read as the terms of a linear model with factors and covariates.

`formulae` parses the formula and evaluates its calls. The coding of factors is ours, since a
default prior treats all levels alike.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from formulae import model_description
from formulae.categorical import ENCODINGS, CategoricalBox
from formulae.environment import Environment
from formulae.terms import Call, Intercept
from formulae.transforms import TRANSFORMS
from pandas.api.types import is_bool_dtype, is_numeric_dtype
from scipy import sparse
from scipy.linalg import helmert

from pmdecide.arguments import is_label
from pmdecide.errors import InputError, LimitError, ModelError
from pmdecide.target import Array, Indices
from pmdecide.wording import listed

FUNCTIONS = {"np": np, "log": np.log, "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs}
# The fixed part of the design is held as a dense matrix.
MAX_FIXED_COLUMNS = 1000
# A column that the others explain but for this share of its length is aliased with them.
ALIASED = 1e-7
SYNTAX = (
    "Write it as in 'y ~ a * C(dose) + log(x) + (1|subject)', with ** for a power, and `backticks` "
    "about a name that has spaces."
)


@dataclass(frozen=True)
class Factor:
    """`codes` are each row's place among the `levels`. The levels of a random one are a sample."""

    name: str
    levels: list[Any]
    codes: Indices
    is_random: bool = False

    @property
    def contrasts(self) -> sparse.csr_array:
        """Orthonormal columns, which sum to zero unless the factor is random."""
        count = len(self.levels)
        return sparse.csr_array(sparse.eye_array(count) if self.is_random else helmert(count).T)


@dataclass(frozen=True)
class Term:
    """The product of some factors, a random one first, and of some covariates."""

    name: str
    factors: tuple[Factor, ...]
    covariates: Mapping[str, Array]

    @property
    def kind(self) -> str:
        if self.covariates:
            return "continuous"
        return "random" if any(factor.is_random for factor in self.factors) else "fixed"

    @property
    def parts(self) -> frozenset[str]:
        factors = ("|" * factor.is_random + factor.name for factor in self.factors)
        return frozenset([*factors, *self.covariates])

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its effects. A slope's last level is left out, as minus the sum of the others."""
        return tuple(len(factor.levels) - bool(self.covariates) for factor in self.factors)

    @property
    def cells(self) -> Indices:
        """Each row's combination of levels."""
        sizes = [len(factor.levels) for factor in self.factors]
        return np.ravel_multi_index([factor.codes for factor in self.factors], sizes)

    @property
    def basis(self) -> sparse.csr_array:
        """From its coefficients to its flat effects."""
        if self.covariates:
            return sparse.eye_array(prod(self.shape), format="csr")
        return sparse.csr_array(reduce(sparse.kron, [f.contrasts for f in self.factors]))

    @property
    def sum_coding(self) -> Array:
        """For each cell, what a slope's effects are multiplied by."""
        coding: Any = np.ones((1, 1))
        for size in self.shape:
            coding = np.kron(coding, np.vstack([np.eye(size), -np.ones(size)]))
        return coding

    def columns(self) -> sparse.csr_array:
        """Its part of the design matrix. Covariates are centred before they are multiplied."""
        if not self.covariates:
            return self.basis[self.cells]
        product = np.prod([x - x.mean() for x in self.covariates.values()], axis=0)
        coding = self.sum_coding[self.cells] if self.factors else 1.0
        return sparse.csr_array(product[:, None] * coding)


@dataclass(frozen=True)
class Design:
    """The response and the terms, but for the intercept."""

    response: str
    y: Array
    terms: tuple[Term, ...]


def read_design(formula: str, data: Any, environment: Environment) -> Design:
    """Refuses data in which some term has no default Bayes factor."""
    description = _parsed(formula)
    if not isinstance(data, pd.DataFrame | Mapping):
        raise InputError(f"data is a {type(data).__name__}. Pass a pandas DataFrame.")
    try:
        table = pd.DataFrame(data)
    except (TypeError, ValueError) as error:
        raise InputError(f"data is no table ({error}). Give columns of one length.") from error
    columns = _Columns(table, environment)
    (response,) = description.response.term.components
    y = columns.read(response)
    if isinstance(y, Factor):
        raise InputError(f"The response {y.name!r} is not numeric. Default priors need numbers.")
    terms = [
        columns.term(_name(term), term.components, None)
        for term in description.common_terms
        if not isinstance(term, Intercept)
    ]
    for term in description.group_terms:
        within = [] if isinstance(term.expr, Intercept) else term.expr.components
        terms.append(columns.term(_name(term), within, term.factor))
    distinct = {term.parts: term for term in reversed(terms)}
    design = Design(_name(response), y, tuple(t for t in terms if distinct[t.parts] is t))
    for term in design.terms:
        _check_margins(term, distinct)
        _check_cells(term)
    _check_rank(design)
    return design


def _name(part: Any) -> str:
    """PyMC allows no slash in the name of a variable."""
    return str(part.name).replace("/", "÷")


def _parsed(formula: str) -> Any:
    if not isinstance(formula, str):
        raise InputError(f"formula is a {type(formula).__name__}. {SYNTAX}")
    try:
        description = model_description(formula)
    except Exception as error:
        raise InputError(f"The formula {formula!r} can't be read: {error}. {SYNTAX}") from error
    if description.response is None:
        raise InputError(f"The formula {formula!r} has no response. Write it as in 'y ~ x'.")
    if not any(isinstance(term, Intercept) for term in description.common_terms):
        raise InputError(
            f"The formula {formula!r} has no intercept, and default priors are for departures "
            "from one. Leave out the '0' or the '- 1'."
        )
    return description


class _Columns:
    """The variables and calls of a formula, evaluated on the data."""

    def __init__(self, data: pd.DataFrame, environment: Environment) -> None:
        self._data = data
        own = Environment([{**TRANSFORMS, **ENCODINGS}]).with_outer_namespace(environment.namespace)
        self._environment = own.with_outer_namespace(FUNCTIONS)

    def term(self, name: str, components: list[Any], group: Any) -> Term:
        values = {_name(c): self.read(c) for c in components}
        factors = [] if group is None else [self._random_factor(group)]
        factors += [value for value in values.values() if isinstance(value, Factor)]
        covariates = {n: value for n, value in values.items() if not isinstance(value, Factor)}
        if group is not None and covariates:
            covariate = next(iter(covariates))
            raise ModelError(
                f"({name}) is a random slope of the covariate {covariate!r}, which has no default "
                f"prior. If that is a factor, write C({covariate}). Otherwise use Bambi."
            )
        return Term(name, tuple(factors), covariates)

    def read(self, component: Any) -> Factor | Array:
        values, is_factor = self._values(component)
        if is_factor or is_bool_dtype(values) or not is_numeric_dtype(values):
            return _factor(_name(component), values)
        return values.to_numpy(dtype=float, copy=True)

    def _random_factor(self, group: Any) -> Factor:
        """The levels of ``school:pupil`` are the combinations that occur."""
        first, *others = (self._values(each)[0] for each in group.components)
        if others:
            first = pd.Series(zip(first, *others, strict=True))
        return replace(_factor(_name(group), first), is_random=True)

    def _values(self, component: Any) -> tuple[pd.Series, bool]:
        """Also whether the formula calls it a factor."""
        data, name = self._data, component.name
        for column in sorted(component.var_names.intersection(data.columns)):
            _check_complete(column, data[column])
        if not isinstance(component, Call):
            if name not in data:
                known = listed(data.columns.tolist(), 12)
                raise InputError(f"The data have no column {name!r}. They have {known}.")
            values, is_factor = data[name], False
        else:
            try:
                with np.errstate(all="ignore"):
                    values = component.call.eval(data, self._environment)
            except KeyError as error:
                raise InputError(f"{name} reads {error}, which is not defined. {SYNTAX}") from error
            except Exception as error:
                raise InputError(f"{name} can't be computed from the data: {error!r}.") from error
            if is_factor := isinstance(values, CategoricalBox):
                values = values.data
        if np.shape(values) != (len(data),):
            raise InputError(f"{name} is not one column. Write a term for each column.")
        values = pd.Series(getattr(values, "array", values), data.index).infer_objects()
        _check_complete(name, values)
        if values.dtype == object and not all(map(is_label, values)):
            raise InputError(
                f"{name!r} holds lists or the like. Give each row one number or label."
            )
        if values.nunique() < 2:
            raise InputError(f"{name!r} has no two different values, so nothing varies with it.")
        return values, is_factor


def _factor(name: str, values: pd.Series) -> Factor:
    categorical = pd.Categorical(values).remove_unused_categories()
    return Factor(name, [*map(_label, categorical.categories)], categorical.codes.astype(np.intp))


def _label(level: Any) -> str | int | float:
    if isinstance(level, tuple):
        return ":".join(map(str, level))
    return level if isinstance(level, str | int | float) else str(level)


def _check_complete(name: str, values: pd.Series | pd.DataFrame) -> None:
    if values.ndim > 1:
        raise InputError(f"The data have several columns named {name!r}. Keep one.")
    for what, is_bad in (("missing", values.isna()), ("infinite", values.isin([np.inf, -np.inf]))):
        if is_bad.any():
            rows = values.index[is_bad.to_numpy()].tolist()
            raise InputError(
                f"{name!r} is {what} in row{'s' * (len(rows) > 1)} {listed(rows)}. Fill in or drop "
                "such rows: every model must be fitted to the same ones."
            )


def _check_margins(term: Term, present: Collection[frozenset[str]]) -> None:
    """Elsewhere a formula lets a term take up its missing margins. Centred effects can't."""
    group = [part for part in term.parts if part.startswith("|")]
    crossed = sorted(term.parts.difference(group))
    for part in crossed if len(term.parts) > 1 else ():
        if term.parts - {part} not in present:
            margin = ":".join(each for each in crossed if each != part) or "1"
            raise ModelError(
                f"{term.name!r} lacks its margin {''.join([margin, *group])!r}, and under default "
                "priors it can't stand in for that. Add it, as 'a * b' and '(a|id)' do. To weigh "
                "sub-models without it, pass requires={} to spike_and_slab."
            )


def _check_cells(term: Term) -> None:
    if not term.factors:
        return
    filled, sizes = np.unique(term.cells), [len(factor.levels) for factor in term.factors]
    if term.kind != "random" and len(filled) < prod(sizes):
        first = np.setdiff1d(np.arange(len(filled) + 1), filled)[0]
        places = zip(term.factors, np.unravel_index(first, sizes), strict=True)
        cell = " and ".join(f"{factor.name} = {factor.levels[i]}" for factor, i in places)
        raise InputError(
            f"The cell with {cell} is empty, so the data can't tell {term.name!r} from its main "
            "effects. Leave that term out, or drop or merge a level."
        )
    if len(filled) == len(term.cells):
        raise ModelError(
            f"{term.name!r} has only one observation in each cell, so it can't be told from the "
            "noise. Leave that term out."
        )


def _check_rank(design: Design) -> None:
    fixed = [term for term in design.terms if term.kind != "random"]
    widths = [prod(len(factor.levels) - 1 for factor in term.factors) for term in fixed]
    if sum(widths) > MAX_FIXED_COLUMNS:
        widest = fixed[int(np.argmax(widths))].name
        raise LimitError(
            f"The fixed terms have {sum(widths):,} coefficients, and the limit is "
            f"{MAX_FIXED_COLUMNS:,}. If the levels of {widest!r} are a sample, write (1|{widest})."
        )
    if sum(widths) + 1 >= len(design.y):
        raise ModelError(
            f"The formula has {sum(widths) + 1} coefficients for {len(design.y)} observations, "
            "which leaves none to estimate the noise. Leave out some terms."
        )
    matrix = np.column_stack([*(term.columns().toarray() for term in fixed), design.y])
    matrix -= matrix.mean(axis=0)
    unexplained = np.abs(np.diag(np.linalg.qr(matrix, mode="r")))
    is_aliased = unexplained <= ALIASED * np.linalg.norm(matrix, axis=0)
    if is_aliased[:-1].any():
        name = np.repeat([term.name for term in fixed], widths)[is_aliased.argmax()]
        raise ModelError(
            f"{str(name)!r} is collinear with the terms before it, so the data can't tell them "
            "apart. Leave one out, or if it is nested in another, make it a group: (1|name)."
        )
    if is_aliased[-1]:
        raise ModelError(
            f"The terms fit {design.response!r} exactly, so their Bayes factor is infinite. Leave "
            "out any term that was computed from the response."
        )
