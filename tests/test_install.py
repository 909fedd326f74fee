import os
import re
import shutil
import subprocess
import sys
import zipfile


def test_the_demo_trains_from_a_wheel_outside_the_checkout_with_xlas_optimisations_on(request, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=request.config.rootpath, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    # Numba checks its cached code against the source's hash, so the checkout's spares the copy its compilation.
    checkout = request.config.rootpath
    for cached in checkout.glob("tkg_jax/**/__pycache__/*.nb[ic]"):
        copy = tmp_path / cached.relative_to(checkout)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(cached, copy)
    # The working directory comes first on the path, so this is the wheel's copy.
    demo = "import tkg_jax.cli; print(tkg_jax.__file__); tkg_jax.cli.main(['demo'])"
    # The other tests turn XLA's optimisations off, to compile faster. Users have them on.
    as_users_have_it = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    out = subprocess.run(
        [sys.executable, "-c", demo],
        cwd=tmp_path,
        env=as_users_have_it,
        check=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    assert str(tmp_path / "tkg_jax") in out
    assert float(next(line for line in out.splitlines() if line.startswith(" all")).split()[2]) > 60
    assert "Forecast for 2024-01-31: " in out
    losses = [float(loss) for loss in re.findall(r"^epoch .* loss +(\S+)", out, re.MULTILINE)]
    assert losses[-1] < 0.97 * losses[0]
