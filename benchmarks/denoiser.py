"""A convex regulariser of images, learned through its prox: `python -m benchmarks.denoiser`.

`--data` is a folder with `bsd/train` and `bsd/Set68`, the grey images of the Berkeley Segmentation
Dataset. The test images are read only after everything has been chosen.
"""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.fft import dct

import cnfjax
from benchmarks import measure

NOISE = 25 / 255
GROUPS, GROUP_SIZE, WIDTH = 16, 3, 7
CURVATURE = 300
PATCH, BATCH = 40, 6
# Fewer windows cover the pixels at a patch's edge, so they do not count.
MARGIN = 5


def cosine_basis():
    """Filters of mean zero. Images have most power at low frequencies, so those start smaller."""
    waves = dct(np.eye(WIDTH), norm="ortho", axis=0)
    frequencies = np.hypot(*np.indices((WIDTH, WIDTH))).ravel() / WIDTH
    return np.float32(np.kron(waves, waves) * frequencies[:, None] ** 0.5)[1:]


def initial(rng):
    filters = rng.normal(size=(GROUPS * GROUP_SIZE, WIDTH**2 - 1)) * 2 / WIDTH**2
    return {"filters": np.float32(filters), "log_widths": np.full(GROUPS, -5, np.float32)}


def regulariser(params, shape):
    """Smooth norms of groups of filters, scaled so that the curvature is at most CURVATURE."""
    filters = params["filters"] @ cosine_basis()
    spectra = jnp.fft.fft2(filters.reshape(-1, WIDTH, WIDTH), (32, 32))
    filters *= jnp.sqrt(CURVATURE / (spectra.real**2 + spectra.imag**2).sum(0).max())
    groups = zip(jnp.split(filters, GROUPS), jnp.exp(params["log_widths"]), strict=True)
    density = sum(width * cnfjax.norm(group, smoothing=width) for group, width in groups)
    return cnfjax.integral(density, cnfjax.spaces.Euclidean(shape), window=(WIDTH, WIDTH))


@jax.jit
def denoise(params, noisy, step):
    edge = WIDTH // 2
    padded = jnp.pad(noisy, edge, "reflect")
    found = cnfjax.prox(regulariser(params, padded.shape), padded, step)
    return found._replace(x=found.x[edge:-edge, edge:-edge])


def with_noise(clean, rng):
    return clean + np.float32(NOISE * rng.normal(size=clean.shape))


def mean_psnr(params, images, step):
    rng = np.random.default_rng(1)
    scores = []
    for clean in images:
        found = denoise(params, with_noise(clean, rng), step)
        assert found.converged
        scores.append(-10 * np.log10(np.mean((np.asarray(found.x) - clean) ** 2)))
    return float(np.mean(scores))


def train(images, minutes):
    """Return the parameters, and the step of the prox that suits whole images best."""
    rng = np.random.default_rng(0)
    optimizer = optax.contrib.muon(0.015, beta=0.9, adam_b2=0.99)

    def loss(params, clean, noisy):
        errors = cnfjax.prox(regulariser(params, clean.shape[1:]), noisy).x - clean
        return jnp.square(errors[:, MARGIN:-MARGIN, MARGIN:-MARGIN]).sum()

    @jax.jit
    def improved(params, state, clean, noisy, share):
        updates, state = optimizer.update(jax.grad(loss)(params, clean, noisy), state, params)
        return optax.apply_updates(params, optax.tree.scale(share, updates)), state

    params = initial(rng)
    state = optimizer.init(params)
    patches = np.lib.stride_tricks.sliding_window_view(images, (PATCH, PATCH), (1, 2))
    start = time.perf_counter()
    while (elapsed := (time.perf_counter() - start) / (60 * minutes)) < 1:
        clean = patches[tuple(rng.integers(patches.shape[:3], size=(BATCH, 3)).T)]
        clean = np.stack([np.rot90(patch, rng.integers(4)) for patch in clean])
        share = np.float32(np.cos(np.pi / 2 * elapsed) ** 2)
        batch = clean, with_noise(clean, rng)
        params, state = jax.block_until_ready(improved(params, state, *batch, share))

    trials = [0.93, 1.0, 1.07]
    parabola = np.polyfit(trials, [mean_psnr(params, images[::7], step) for step in trials], 2)
    return params, float(np.clip(-parabola[1] / (2 * parabola[0]), 0.8, 1.2))


def read_images(folder):
    """All lie on their long sides, so that one shape compiles."""
    from PIL import Image  # not at the top, since `benchmarks.gpu` does without it

    images = [
        np.asarray(Image.open(path), np.float32) / 255 for path in sorted(folder.glob("*.png"))
    ]
    return np.stack([image if len(image) <= len(image.T) else image.T for image in images])


def time_prox(params, step, clean):
    noisy = with_noise(clean, np.random.default_rng(2))
    model = jax.jit(regulariser, static_argnums=1)(params, clean.shape)
    call, compiling = measure.compiled(cnfjax.prox, model, noisy, step)
    results, seconds = measure.race({"prox": call}, rounds=3)
    assert results["prox"].converged
    return int(results["prox"].steps), compiling, seconds["prox"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=26, help="for the gradient steps")
    parser.add_argument("--weights", type=Path, help="read if it exists, and otherwise written")
    options = parser.parse_args()
    measure.print_machine()
    if options.weights and options.weights.exists():
        params = dict(np.load(options.weights))
        step = float(params.pop("step"))
    else:
        images = read_images(options.data / "bsd/train")
        (params, step), seconds = measure.timed(
            lambda: jax.device_get(train(images, options.minutes))
        )
        print(f"Training took {seconds / 60:.1f} minutes; the step is {step:.3f}", flush=True)
        if options.weights:
            np.savez(options.weights, step=step, **params)
    images = read_images(options.data / "bsd/Set68")
    print(f"Mean PSNR on {len(images)} test images: {mean_psnr(params, images, step):.3f} dB")

    measure.print_header("pixels", "steps", "compile, s", "prox, s", "peak of the process, GiB")
    for clean in images[0], np.block([list(row) for row in np.split(images[:6], 3)]):
        found, peak = measure.in_fresh_process(time_prox, params, step, clean)
        measure.print_row(f"{len(clean)} x {len(clean.T)}", *found, peak)


if __name__ == "__main__":
    main()
