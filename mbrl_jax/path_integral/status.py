"""Whether a solution can be trusted, and if not, why."""

import enum


class Verdict(enum.IntEnum):
    """The values of `solution.code`."""

    OK = 0
    INACCURATE = 1
    LEAVES_DATA = 2
    TOO_FEW_SAMPLES = 3
    NEGATIVE_DESIRABILITY = 4
    DIVERGED = 5
    NO_TEMPERATURE = 6
    COST_UNDEFINED = 7
    COST_INFINITE = 8
    INFEASIBLE = 9


# From here on the task itself is at fault, which is an error wherever one can be raised.
FIRST_ERROR = Verdict.NO_TEMPERATURE

EXPLANATIONS = {
    Verdict.OK: "ok",
    Verdict.INACCURATE: (
        "the costs that it predicts differ from those of its policy on the learned model. "
        "Gather the data closer to where the plant will run, soften the costs, shorten dt, or give "
        "`Grid` more `nodes`"
    ),
    Verdict.LEAVES_DATA: (
        "its paths on the learned model end outside the data. Gather transitions where the task "
        "takes the plant"
    ),
    Verdict.TOO_FEW_SAMPLES: (
        "there are too few samples for this horizon: the error of the learned drift adds up to "
        "too much. Gather more transitions, or draw them with `pi.sample`"
    ),
    Verdict.NEGATIVE_DESIRABILITY: (
        "the estimate of Ψ is negative in part of the data, where the policy means nothing. "
        "Use the default method, or more samples"
    ),
    Verdict.DIVERGED: (
        "the recursion diverged, so the policy is zero. Gather the data closer to where the plant "
        "will run, or smooth the costs. With `KernelOperator`, raise `ridge` or set `clamp`"
    ),
    Verdict.NO_TEMPERATURE: (
        "no λ fits noise = λ (2R)⁻¹. Choose `R` as a multiple of the inverse of `noise`"
    ),
    Verdict.COST_UNDEFINED: (
        "`running_cost` or `terminal_cost` is NaN or -inf within the data. Make each a number "
        "there, or +inf to forbid a state"
    ),
    Verdict.COST_INFINITE: (
        "a cost is infinite within the data, and the method for four or more states needs smooth "
        "costs. Replace the wall by a smooth penalty"
    ),
    Verdict.INFEASIBLE: (
        "every path through the data has an infinite cost. Check that the data reach the states "
        "that the costs allow, and that those are not narrower than a cell of the grid"
    ),
}
