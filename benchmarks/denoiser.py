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
PATCH, BATCH = 40, 8
MOST_ZOOM = 1.3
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
    edge = WIDTH + 1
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


def enlarged(image, rng):
    """The training images are reduced copies, with more detail in a pixel than a photograph has."""
    from PIL import Image

    side = round(len(image) * rng.uniform(1, MOST_ZOOM))
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.LANCZOS))


def patch_of(image, rng):
    row, column = rng.integers(len(image) - PATCH, size=2)
    return image[row : row + PATCH, column : column + PATCH][:, :: rng.choice([-1, 1])]


def train(images, minutes):
    """Return the parameters, and the step of the prox that suits whole images best."""
    rng = np.random.default_rng(0)
    images = [enlarged(image, rng) for image in images]
    optimizer = optax.contrib.muon(0.015, beta=0.9, adam_b2=0.99)

    def loss(params, clean, noisy):
        errors = cnfjax.prox(regulariser(params, clean.shape[1:]), noisy).x - clean
        squares = jnp.square(errors[:, MARGIN:-MARGIN, MARGIN:-MARGIN]).sum((1, 2))
        return squares.sum(), squares

    # A patch is too small for XLA to share out among cores.
    gradients = jax.pmap(jax.grad(loss, has_aux=True), in_axes=(None, 0, 0))

    @jax.jit
    def improved(params, state, parts, share):
        updates, state = optimizer.update(jax.tree.map(lambda a: a.sum(0), parts), state, params)
        return optax.apply_updates(params, optax.tree.scale(share, updates)), state

    params = initial(rng)
    state = optimizer.init(params)
    errors = np.ones(len(images))
    start = time.perf_counter()
    while (elapsed := (time.perf_counter() - start) / (60 * minutes)) < 1:
        # The mean PSNR weighs each image by the reciprocal of its error.
        chosen = rng.choice(len(images), BATCH, p=1 / errors / (1 / errors).sum())
        clean = np.stack([patch_of(images[index], rng) for index in chosen])
        clean = clean.reshape(jax.device_count(), -1, PATCH, PATCH)
        parts, squares = jax.device_get(gradients(params, clean, with_noise(clean, rng)))
        errors[chosen] += 0.05 * (squares.ravel() - errors[chosen])
        share = np.float32(np.cos(np.pi / 2 * elapsed) ** 2)
        params, state = jax.device_get(improved(params, state, parts, share))

    trials = [0.95, 1.0, 1.05]
    crops = [image[:180, :180] for image in images[::5]]
    parabola = np.polyfit(trials, [mean_psnr(params, crops, step) for step in trials], 2)
    return params, float(np.clip(-parabola[1] / (2 * parabola[0]), 0.9, 1.1))


def read_images(folder):
    from PIL import Image  # not at the top, since `benchmarks.gpu` does without it

    return [np.asarray(Image.open(path), np.float32) / 255 for path in sorted(folder.glob("*.png"))]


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
    parser.add_argument("--minutes", type=float, default=26.5, help="for the gradient steps")
    parser.add_argument("--weights", type=Path, help="read if it exists, and otherwise written")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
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
    wide = [image for image in images if image.shape == (321, 481)]
    for clean in wide[0], np.block([wide[:2], wide[2:4], wide[4:6]]):
        found, peak = measure.in_fresh_process(time_prox, params, step, clean)
        measure.print_row(f"{len(clean)} x {len(clean.T)}", *found, peak)


if __name__ == "__main__":
    main()
