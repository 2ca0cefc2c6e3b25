"""The training losses of each network family. NaN targets are excluded from the loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bregma.devices import enable_mixed_precision
from bregma.simulation.shapes import LABEL_COUNT
from bregma.synthesis.network_factory import move_network_to_device
from bregma.synthesis.networks import syndiff
from bregma.synthesis.networks.resvit import PatchDiscriminator
from bregma.synthesis.networks.synthmorph import integrate_velocity, warp_tensor
from bregma.synthesis.networks.unet import decode_predicted_error
from bregma.synthesis.presets import ModelConfig, TrainingConfig

_L1_WEIGHT, _FEATURE_MATCHING_WEIGHT = 100.0, 10.0
_R1_WEIGHT, _R1_INTERVAL = 1.0, 64
_SMOOTHNESS_WEIGHT = 0.5
_HUBER_BETA, _UNCERTAINTY_WEIGHT = 0.3, 0.06


def _compute_masked_mean(values: Tensor, target: Tensor) -> Tensor:
    """Average `values` over the voxels where `target` is finite."""
    valid = target.isfinite()
    return (values * valid).sum() / valid.sum().clamp(min=1)


class Objective:
    """Huber loss, plus the Laplace negative log-likelihood of any predicted error."""

    discriminator: nn.Module | None = None

    def compute_losses(
        self, network: nn.Module, inputs: Tensor, target: Tensor, step: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the generator loss, and the discriminator loss or None."""
        with enable_mixed_precision():
            image, encoded_error = network(inputs).tensor_split([target.shape[1]], 1)
        real = target.nan_to_num()
        loss = _compute_masked_mean(
            functional.smooth_l1_loss(image, real, None, None, "none", _HUBER_BETA), target
        )
        if encoded_error.numel():
            scale, error = decode_predicted_error(encoded_error), (image.detach() - real).abs()
            loss = loss + _UNCERTAINTY_WEIGHT * _compute_masked_mean(
                error / scale + (scale / 0.01).log(), target
            )
        return loss, None

    def compute_validation_error(
        self, network: nn.Module, inputs: Tensor, target: Tensor
    ) -> Tensor:
        """Return the validation metric: the mean absolute error."""
        with enable_mixed_precision():
            image = network(inputs)[:, : target.shape[1]]
        return _compute_masked_mean((image - target.nan_to_num()).abs(), target)


class _AdversarialObjective(Objective):
    """Least-squares adversarial loss, L1 and feature matching."""

    discriminator: nn.Module

    def __init__(self, config: ModelConfig) -> None:
        self.discriminator = move_network_to_device(PatchDiscriminator(config), config)

    def compute_losses(
        self, network: nn.Module, inputs: Tensor, target: Tensor, step: int
    ) -> tuple[Tensor, Tensor | None]:
        real = target.nan_to_num()
        with enable_mixed_precision():
            fake = network(inputs)[:, : target.shape[1]] * target.isfinite()
            real_outputs, fake_outputs = (
                self.discriminator(inputs, real),
                self.discriminator(inputs, fake),
            )
        layers = zip(fake_outputs[:-1], real_outputs[:-1], strict=True)
        feature_loss = sum(
            functional.l1_loss(fake_features, real_features.detach())
            for fake_features, real_features in layers
        )
        adversarial_loss = 0.5 * (fake_outputs[-1] - 1).square().mean()
        return (
            adversarial_loss
            + _L1_WEIGHT * _compute_masked_mean((fake - real).abs(), target)
            + _FEATURE_MATCHING_WEIGHT * feature_loss,
            0.5 * (real_outputs[-1] - 1).square().mean() + 0.5 * fake_outputs[-1].square().mean(),
        )


class _DiffusionObjective(Objective):
    """Softplus adversarial loss on one reverse step, with lazy R1 regularisation, and L1."""

    discriminator: nn.Module

    def __init__(self, config: ModelConfig) -> None:
        self.discriminator = move_network_to_device(syndiff.DiffusionDiscriminator(config), config)

    def compute_losses(
        self, network: nn.Module, inputs: Tensor, target: Tensor, step: int
    ) -> tuple[Tensor, Tensor | None]:
        assert isinstance(network, syndiff.SynDiff)
        real, is_regularised = target.nan_to_num(), step % _R1_INTERVAL == 0
        timestep = torch.randint(syndiff.DIFFUSION_STEP_COUNT, (len(real),), device=real.device)
        latent = torch.randn(len(real), syndiff.LATENT_SIZE, device=real.device)
        previous, noisier = syndiff.sample_forward_pair(real, timestep)
        with enable_mixed_precision():
            clean = network.denoise(noisier, inputs, timestep, latent)
            generated_previous = syndiff.sample_posterior(
                clean, noisier, timestep, torch.randn_like(real)
            )
            real_outputs = self.discriminator(
                previous.requires_grad_(is_regularised), noisier, inputs, timestep
            )
            fake_outputs = self.discriminator(generated_previous, noisier, inputs, timestep)
        discriminator_loss = (
            functional.softplus(-real_outputs).mean() + functional.softplus(fake_outputs).mean()
        )
        if is_regularised:
            (gradient,) = torch.autograd.grad(real_outputs.sum(), previous, create_graph=True)
            discriminator_loss = (
                discriminator_loss + _R1_WEIGHT / 2 * gradient.square().flatten(1).sum(1).mean()
            )
        # Voxels without a target regress to 0, because each step feeds them to the next.
        error = (clean - real).abs()
        l1 = _compute_masked_mean(error, target) + 0.1 * error.mean()
        return functional.softplus(-fake_outputs).mean() + _L1_WEIGHT * l1, discriminator_loss


class _LabelOverlapObjective(Objective):
    """SynthMorph's soft Dice loss on label maps, with a velocity smoothness penalty."""

    def compute_losses(
        self, network: nn.Module, inputs: Tensor, target: Tensor, step: int
    ) -> tuple[Tensor, Tensor | None]:
        velocity = network(inputs)
        fixed, moving = functional.one_hot(target, LABEL_COUNT).float().movedim(-1, 2).unbind(1)
        moved = warp_tensor(moving, integrate_velocity(velocity))
        dice = 2 * (fixed * moved).sum() / (fixed.square().sum() + moved.square().sum())
        roughness = sum(velocity.diff(dim=axis).square().mean() for axis in (2, 3, 4))
        return 1 - dice + _SMOOTHNESS_WEIGHT * roughness, None

    def compute_validation_error(
        self, network: nn.Module, inputs: Tensor, target: Tensor
    ) -> Tensor:
        return self.compute_losses(network, inputs, target, 0)[0]


def build_objective(config: ModelConfig, training_config: TrainingConfig) -> Objective:
    """Build the objective for the network family of `config`."""
    if config.family == "synthmorph":
        return _LabelOverlapObjective()
    if config.family == "syndiff":
        return _DiffusionObjective(config)
    return _AdversarialObjective(config) if training_config.adversarial else Objective()
