"""`python -m tests.emulator ARGUMENTS` is pytest, with the stand-in driver installed."""

import sys

import pytest

from tests.emulator.driver import install

install()
sys.exit(pytest.main(sys.argv[1:]))
