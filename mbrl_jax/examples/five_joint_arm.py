"""Path-integral reaching with a five-joint arm: null against skill sampling, and new targets.

This is the experiment of section 5.2 of the kernel paper, on the problem of `reaching`.
"""

import warnings
from typing import Any

import jax
import numpy as np

from .. import path_integral as pi
from . import reaching
from .example import Demonstration
from .reaching import DT, NOISE, PLANE, START, hand

_HAND_LENGTH = 0.13  # About a third of the median distance between sampled hands.


def demonstrate(paths: int = 1_000, runs: int = 300, rank: int = 300) -> Demonstration:
    """The default is given a fifth of the `paths` that the paper's estimator is."""
    system, targets = reaching.system(), reaching.targets()
    null_key, skill_key, key = jax.random.split(jax.random.key(0), 3)
    samples = {"null": reaching.training_paths(None, paths, null_key)}
    default = pi.embed(
        reaching.training_paths(None, paths // 5, null_key).transitions(), 1.0, NOISE
    )
    skill = default.solve(reaching.skill())
    samples["skill"] = reaching.training_paths(skill, paths, skill_key)

    method = pi.KernelOperator(pi.Gaussian(_HAND_LENGTH, hand), 1e-6, rank)
    null = pi.embed(samples["null"].transitions(), 1.0, NOISE, method=method)
    skilled = pi.embed(samples["skill"].transitions(), 1.0, NOISE, method=method, skill=skill)
    solvers = {
        "default, null samples": lambda target: default.solve(reaching.reach(target)),
        "paper, null samples": lambda target: null.solve(reaching.reach(target)),
        "paper, skill samples": lambda goal: skilled.solve(reaching.reach(goal, with_skill=False)),
        "iLQG": lambda target: pi.ilqg(system, reaching.reach(target), START, dt=DT),
    }

    hands, scores = {}, {}
    for name, solve in solvers.items():
        tasks = [reaching.reach(target) for target in targets]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The table shows it.
            policies = [solve(target) for target in targets]
        follow = lambda policy, task: pi.rollout(
            system, policy, START, dt=DT, key=key, task=task, count=runs
        )
        results = list(map(follow, policies, tasks))
        hands[name] = np.array([_hands(result) for result in results])
        miss = np.linalg.norm(hands[name][:, :, -1] - targets[:, None], axis=-1).mean()
        scores[name] = *np.mean(list(map(reaching.cost_and_bound, results, tasks)), 0), miss

    bound = scores["default, null samples"][1]
    lines = [f"six new targets, {runs:,} runs each", ""]
    lines.insert(
        1, f"The default has {20 * paths:,} transitions, and the paper's estimator {100 * paths:,}."
    )
    lines.append(f"{'policy':24}{'cost':>8}{'excess':>8}{'final miss':>12}")
    for name, (cost, _, miss) in scores.items():
        lines.append(f"{name:24}{cost:8.3f}{cost / bound - 1:8.1%}{miss:12.3f}")
    lines += [f"{'lower bound':24}{bound:8.3f}", ""]
    sampled = {name: _hands(sample) for name, sample in samples.items()}
    for name, positions in sampled.items():
        near = np.mean(np.abs(positions[..., 0] - PLANE) < 0.1)
        lines.append(f"Under the {name} policy, {near:.0%} of the samples are near the plane.")
    figure = _draw(sampled, hands, scores, targets)
    return Demonstration("\n".join(lines), figure, bool(skill.ok & np.isfinite(bound)))


def _hands(paths: pi.Paths) -> np.ndarray:
    return np.asarray(jax.vmap(jax.vmap(hand))(paths.x))


def _draw(sampled: dict, hands: dict, scores: dict, targets: np.ndarray) -> Any:
    import matplotlib.pyplot as plt

    layout = [[name for name in sampled for _ in range(2)], list(hands)]
    figure, axes = plt.subplot_mosaic(layout, figsize=(13, 7), layout="constrained")
    for name, positions in sampled.items():
        points = positions[:200, ::5].reshape(-1, 3)
        axes[name].plot(points[:, 1], points[:, 0], ".", markersize=1.5, alpha=0.5)
        axes[name].axhline(PLANE, color="black", linewidth=1)
        title = f"Hands sampled under the {name} policy, and the plane"
        axes[name].set(title=title, xlabel="y", ylabel="x", xlim=(-0.8, 0.8), ylim=(0.1, 1.05))
    for name, positions in hands.items():
        for index, runs in enumerate(positions):
            axes[name].plot(*runs.mean(0)[:, 1:].T, color=f"C{index}")
            axes[name].plot(*runs[:60, -1, 1:].T, ".", color=f"C{index}", markersize=2.5)
        axes[name].plot(*targets[:, 1:].T, "k+", markersize=12)
        title = f"{name}\ncost {scores[name][0]:.3f}"
        limits = dict(xlim=(-0.6, 0.6), ylim=(-0.75, 0.45), aspect="equal")
        axes[name].set(title=title, xlabel="y", ylabel="z", **limits)
    figure.supxlabel("Below: the mean path to each target (+), and where single runs end")
    return figure
