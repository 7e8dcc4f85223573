"""What the tests share: servers, stand-ins and sample files."""

from pathlib import Path

SUPPORT = Path(__file__).parent
SAMPLES = SUPPORT.parent / "samples"
