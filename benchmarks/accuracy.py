"""Print the accuracy tables of path-integral control: `python -m benchmarks.accuracy`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from mbrl_jax import path_integral as pi
from mbrl_jax.examples import reaching, slits

KEYS = range(3)


def slit_rows(name, slit):
    z, _, inputs = map(jnp.asarray, slit.by_quadrature())
    tabulated = lambda x, t: jnp.interp(x, z, inputs[jnp.round(t / slits.DT).astype(int)])

    def closed_loop(policy):
        starts, key = np.array(slit.starts)[:, None], jax.random.key(99)
        options = dict(dt=slits.DT, key=key, task=slit.task(), count=2_000)
        return slits.cost_and_hits(pi.rollout(slit.system(), policy, starts, **options))

    def solve(seed, count, independent, method):
        box, key = (-slit.box, slit.box), jax.random.key(seed)
        data = pi.sample(slit.system(), box, count, slits.DT, key, independent=independent)
        return pi.embed(data, 1.0, 1.0, method=method).solve(slit.task())

    exact_cost, exact_hits = closed_loop(tabulated if slit.wind else slit.policy)
    yield f"| {name} | exact | | | 1 | {exact_hits:.3f} |"
    for label, *settings in (
        ("default, 2,000 of `pi.sample`", 2_000, False, None),
        ("default, 100,000 independent", 100_000, True, None),
        ("paper, 100,000 independent", 100_000, True, pi.KernelOperator(rank=64)),
    ):
        solutions = [solve(seed, *settings) for seed in KEYS]
        errors = [slit.l1_error(solution.desirability) for solution in solutions]
        costs, hits = np.transpose([closed_loop(solution) for solution in solutions])
        worst = lambda values, truth: values[np.abs(values - truth).argmax()]
        loop = f"{worst(costs / exact_cost, 1):.3f} | {worst(hits, exact_hits):.3f}"
        yield f"| | {label} | {np.median(errors):.1e} | {max(errors):.1e} | {loop} |"


def arm_rows():
    system, start, key = reaching.system(), reaching.START, jax.random.key(99)
    tasks = [reaching.reach(target) for target in reaching.targets()]

    def score(policies):
        follow = lambda u, task: pi.rollout(
            system, u, start, dt=reaching.DT, key=key, task=task, count=2_000
        )
        return np.mean(list(map(reaching.cost_and_bound, map(follow, policies, tasks), tasks)), 0)

    box = lambda width: (
        lambda key: pi.sample(system, (start - width, start + width), 20_000, reaching.DT, key)
    )
    sources = {
        "default, 200 paths": lambda key: reaching.training_paths(None, 200, key).transitions(),
        "default, box of ±1 rad": box(1.0),
        "default, box of ±1.5 rad": box(1.5),
    }
    bound = None
    for name, draw in sources.items():
        embeddings = [pi.embed(draw(jax.random.key(k)), 1.0, reaching.NOISE) for k in KEYS]
        costs, bounds = np.transpose([score(map(e.solve, tasks)) for e in embeddings])
        bound = bound or bounds.mean()
        yield f"| {name} | {np.median(costs) / bound - 1:.1%} | {costs.max() / bound - 1:.1%} |"
    cost, _ = score(pi.ilqg(system, task, start, dt=reaching.DT) for task in tasks)
    yield f"| iLQG | {cost / bound - 1:.1%} | |"
    yield f"| no input | {score([None] * len(tasks))[0] / bound - 1:.0%} | |"
    yield f"\nThe bound is {bound:.4f}."


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", UserWarning)
    print(
        "| set | method | median L1 | worst L1 | worst cost | worst hits |\n"
        "|---|---|--:|--:|--:|--:|"
    )
    for name, slit in dict(mild=slits.MILD, drift=slits.DRIFT, Kappen=slits.KAPPEN).items():
        print(*slit_rows(name, slit), sep="\n", flush=True)
    print("\n| policy | median excess | worst excess |\n|---|--:|--:|")
    print(*arm_rows(), sep="\n")
