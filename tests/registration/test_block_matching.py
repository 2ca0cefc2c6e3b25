import numpy as np
import pytest

from bregma import Affine, Grid, Volume
from bregma.registration.block_matching import BlockMatches, _compute_block_norms, match_blocks
from bregma.registration.mind_ssc import CHANNEL_COUNT, MindDescriptors


def test_match_blocks_equals_direct_sums_beyond_moving_grid():
    rng, grid = np.random.default_rng(0), Grid.from_centre((6, 3, 3), 2.0)
    fixed, moving = (
        MindDescriptors(
            rng.normal(size=(*part.shape, CHANNEL_COUNT)).astype("f4"),
            Volume(np.ones(part.shape, bool), part),
        )
        for part in (grid, grid.crop_to_box(np.s_[1:, :2, :]))
    )
    padded = np.pad(moving.values, [(4, 3), (3, 4), (3, 3), (0, 0)])
    norms = np.pad(_compute_block_norms(moving, 3), [(4, 3), (3, 4), (3, 3)], "edge")
    for scores, x in zip(match_blocks(fixed, moving, 3, 3).scores, (0, 3), strict=True):
        for i, j, k in np.ndindex(scores.shape):
            window = padded[x + i : x + i + 3, j : j + 3, k : k + 3]
            expected = (fixed.values[x : x + 3] * window).sum() / 27 / norms[x + i, j, k]
            assert scores[i, j, k] == pytest.approx(expected, abs=1e-5)


def test_vote_rigid_poses_recovers_rotation_and_shift():
    centres = np.random.default_rng(0).uniform(-30, 30, (60, 3))
    pose = Affine.rigid((8, -10, 5), (6, -4, 8), centres.mean(axis=0))
    shifts = (np.indices((21, 21, 21)).transpose(1, 2, 3, 0) - 10) * 2.0
    distances = np.linalg.norm(shifts - (pose(centres) - centres)[:, None, None, None], axis=-1)
    matches = BlockMatches(centres, np.exp(-(distances**2) / 18).astype("f4"), 2.0)
    poses, votes = matches.vote_rigid_poses(20, 16)
    assert np.abs(Affine(poses[votes.argmax()])(centres) - pose(centres)).max() < 3
    assert np.abs(matches.find_best_shifts(pose, 4) - (pose(centres) - centres)).max() < 0.3
