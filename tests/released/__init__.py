"""What has been released, and so has to keep working. README.md says how it is kept."""

from pathlib import Path

FOLDER = Path(__file__).parent
