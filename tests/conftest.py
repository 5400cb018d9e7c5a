import os

import jax
import matplotlib

jax.config.update("jax_enable_x64", True)
matplotlib.use("Agg")
if jax.__version_info__ < (0, 11):  # The tests mostly compile, and this saves a third of that.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
