#!/usr/bin/env bash
# Run everyday.py on the Windows builds of Python, torch and Numba.   windows.sh FOLDER [ROUNDS]
# Needs micromamba, and from Debian: wine wine64 binutils-mingw-w64-x86-64. `python` must have mnistlab and uv.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
version=$(cat "$project/.python-version")
mkdir -p "$1" && cd "$1"

[ -d py ] || micromamba create -y -q -p "$PWD/py" --platform win-64 -c conda-forge python="$version" vc14_runtime ucrt
python -m uv pip install --quiet --python-platform x86_64-pc-windows-msvc --python-version "$version" \
    --target py/Lib/site-packages --reinstall-package mnistlab --constraint "$project/constraints.txt" "$project[onnx]"

# Wine 8 lacks CopyFile2 and part of WMI, which Python can do without. Nor has it the library that gives Rust its
# random bytes, or a call that OpenMP pins threads with.
echo 'import sys, _winapi; sys.modules["_wmi"] = None; vars(_winapi).pop("CopyFile2", None)' > py/Lib/site-packages/wine.pth
printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > random.def
x86_64-w64-mingw32-ld --shared -e 0 -o py/bcryptprimitives.dll random.def
export KMP_AFFINITY=disabled WINEPREFIX="$PWD/prefix" WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b'
export WINEPATH="Z:$PWD/py;Z:$PWD/py/Library/bin"
windows() { /usr/lib/wine/wine64 "$@" < /dev/null 2>&1 | cat; }

# In a venv, as users have it: there Python is the child of a launcher.
[ -d venv ] || windows py/python.exe -m venv --system-site-packages --without-pip venv
# Wine's desktop would keep a command's pipes open, and its mount manager makes each stat ten times as slow.
export WINEDLLOVERRIDES="$WINEDLLOVERRIDES;explorer.exe,mountmgr.sys="
rm -rf exchange && mkdir exchange
everyday=$project/tests/portability/everyday.py
python "$everyday" --rounds 0 --leave exchange/linux
windows venv/Scripts/python.exe "Z:$everyday" --rounds "${2:-1}" --check exchange/linux --leave exchange/windows
python "$everyday" --rounds 0 --check exchange/windows
