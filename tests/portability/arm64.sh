#!/usr/bin/env bash
# Check the reference receipts on an emulated ARM64 CPU. Needs micromamba, and Debian or Ubuntu with qemu-user.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
home=${1:-$project/.venv-arm64}

if [ ! -x "$home/python" ]; then
    mkdir -p "$home"/{apt/lists/partial,apt/archives/partial,root} && touch "$home/apt/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o APT::Sandbox::User="$(id -un)"
         -o Dir::State="$home/apt" -o Dir::State::status="$home/apt/status" -o Dir::Cache="$home/apt")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends libc6
    for package in "$home"/apt/archives/*.deb; do dpkg -x "$package" "$home/root"; done
    version=$(cat "$project/.python-version")
    CONDA_OVERRIDE_GLIBC=2.28 micromamba create -y -q -p "$home/py" --platform linux-aarch64 -c conda-forge \
        python="$version" libstdcxx

    # What a replay imports. torch 2.10 is the last ARM64 wheel that is built without CUDA.
    python3 -m pip wheel -q -w "$home/wheels" --no-deps antlr4-python3-runtime==4.9.3
    python3 -m pip install -q --target "$home/packages" --only-binary=:all: --find-links "$home/wheels" \
        --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 \
        torch==2.10.0 numba hydra-core typer rich pydantic safetensors platformdirs psutil xxhash \
        loky pillow simplejpeg

    # -0 makes this script Python's own sys.executable, so that the replay's process is emulated too.
    cat > "$home/python" <<SCRIPT
#!/bin/sh
export PYTHONHOME="$home/py" PYTHONPATH="$project:$home/packages" NUMBA_CACHE_DIR="$home/kernels"
exec qemu-aarch64 -cpu neoverse-n1 -L "$home/root" -E LD_LIBRARY_PATH="$home/py/lib" \\
    -0 "$home/python" "$home/py/bin/python$version" "\$@"
SCRIPT
    chmod +x "$home/python"
fi

export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+fp-armv8  # LLVM would read the host's /proc/cpuinfo
unset OPENBLAS_CORETYPE
"$home/python" -c 'import platform, numba, numpy, torch
print(platform.machine(), "python", platform.python_version(), *(f"{m.__name__} {m.__version__}" for m in (torch, numpy, numba)))'
"$home/python" -m mnistlab verify-repro --reference
