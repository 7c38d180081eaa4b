"""SciPy's L-BFGS-B, for all solvers of stock objectives."""

from collections.abc import Callable
from functools import cache
from typing import Any

from kbp_core.geometry.grid import FloatArray


@cache
def _load_scipy() -> tuple[Callable[..., Any], Any]:
    """Import the solver, and return it with a controller for the BLAS threads that it loaded."""
    from scipy.optimize import fmin_l_bfgs_b
    from threadpoolctl import ThreadpoolController

    return fmin_l_bfgs_b, ThreadpoolController()


def minimize_in_bounds(
    function: Callable[[FloatArray], tuple[float, FloatArray]],
    start: FloatArray,
    bounds: FloatArray,
    max_iterations: int,
    has_converged: Callable[[float], bool] = lambda value: False,
    *,
    memory: int = 10,
) -> FloatArray:
    """Minimise `function`, which returns a value and its gradient, within `bounds` (variables, 2).

    `has_converged` gets each iteration's value, and ends the search if it returns True. `memory` is the number
    of steps that approximate the Hessian.
    """

    def check_convergence(intermediate_result: Any) -> None:
        if has_converged(intermediate_result.fun):
            raise StopIteration

    solve, blas = _load_scipy()
    options = {"m": memory, "factr": 0, "pgtol": 0, "maxiter": max_iterations, "maxfun": 20 * max_iterations}
    with blas.limit(limits=1, user_api="blas"):  # the matrices are small, and idle threads busy-wait
        return solve(function, start, bounds=bounds.tolist(), callback=check_convergence, **options)[0]
