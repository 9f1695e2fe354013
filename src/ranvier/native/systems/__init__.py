"""What differs between operating systems. Nothing else in Ranvier asks which one it is on."""

import sys

from ranvier.native.systems.base import System

if sys.platform == "win32":
    from ranvier.native.systems.windows import Windows as _Here
elif sys.platform == "darwin":
    from ranvier.native.systems.macos import MacOS as _Here
elif sys.platform == "linux":
    from ranvier.native.systems.linux import Linux as _Here
else:
    from ranvier.native.systems.posix import Posix as _Here

system: System = _Here()
