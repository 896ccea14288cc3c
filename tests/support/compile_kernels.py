"""Fill numba's cache before the tests start, so that their workers do not each compile it."""

from leafwise import Experiment
from leafwise_services.app.warmup import warm_up_kernels

if __name__ == "__main__":
    spec = {"name": "x", "goal": "click", "offers": ["a", "b", "c"]}
    covariates = [{"name": "device", "levels": ["x", "y", "z"]}, {"name": "age", "type": "number"}]
    for fields in (
        {"covariates": covariates},
        {"covariates": covariates, "model": "cart"},
        {"objective": "best_offer", "batches": {"size": 1000, "count": 5}},
    ):
        warm_up_kernels(Experiment.from_dict(spec | fields))
