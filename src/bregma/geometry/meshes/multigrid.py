"""Two-level smoothed aggregation multigrid, for Poisson systems on a mesh."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from bregma.compute import Array, kernel

_JACOBI_WEIGHT = 2 / 3  # The usual 4/3 over the spectral radius, which is about 2.


class MultigridSolver:
    """An iterative solver for a symmetric positive definite `matrix` and (n, 3) right-hand sides.

    Only a coarse system of a ninth of the size is factorised.
    """

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._matrix, self._inverse_diagonal = matrix, 1 / matrix.diagonal()
        self._structure = (matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32))
        size = matrix.shape[0]
        labels = np.full(size, -1)
        _aggregate_rows(*self._structure, labels)
        membership = sparse.csr_array((np.ones(size), labels, np.arange(size + 1)))
        damping = sparse.diags_array(_JACOBI_WEIGHT * self._inverse_diagonal)
        self._prolongation = membership - damping @ (matrix @ membership)
        self._restriction = self._prolongation.T.tocsr()
        coarse = (self._restriction @ (matrix @ self._prolongation)).tocsc()
        self._coarse_solver = splu(coarse, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})

    def refine_solution(self, solution: Array, right_hand_side: Array) -> None:
        """Improve `solution` in place by one V-cycle."""
        system = (*self._structure, self._matrix.data, self._inverse_diagonal, right_hand_side)
        _relax_rows(*system, solution)
        residual = right_hand_side - self._matrix @ solution
        solution += self._prolongation @ self._coarse_solver.solve(self._restriction @ residual)
        _relax_rows(*system, solution)


@kernel
def _aggregate_rows(starts: Array, columns: Array, labels: Array) -> None:
    """Label disjoint neighbourhoods greedily, and attach each other row to an adjacent one."""
    label_count = 0
    for row in range(len(labels)):
        is_free = True
        for slot in range(starts[row], starts[row + 1]):
            is_free &= labels[columns[slot]] < 0
        if is_free:
            for slot in range(starts[row], starts[row + 1]):
                labels[columns[slot]] = label_count
            label_count += 1
    for row in range(len(labels)):
        for slot in range(starts[row], starts[row + 1]):
            if labels[row] < 0:
                labels[row] = labels[columns[slot]]


@kernel
def _relax_rows(
    starts: Array,
    columns: Array,
    values: Array,
    inverse_diagonal: Array,
    right_hand_side: Array,
    solution: Array,
) -> None:
    """Apply one forward and one backward Gauss-Seidel sweep."""
    size = len(solution)
    for index in range(2 * size):
        row = np.uintp(min(index, 2 * size - 1 - index))
        x, y, z = right_hand_side[row, 0], right_hand_side[row, 1], right_hand_side[row, 2]
        for slot in range(np.uintp(starts[row]), np.uintp(starts[row + np.uintp(1)])):
            column = np.uintp(columns[slot])
            x -= values[slot] * solution[column, 0]
            y -= values[slot] * solution[column, 1]
            z -= values[slot] * solution[column, 2]
        solution[row, 0] += x * inverse_diagonal[row]
        solution[row, 1] += y * inverse_diagonal[row]
        solution[row, 2] += z * inverse_diagonal[row]
