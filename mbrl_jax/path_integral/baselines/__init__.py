"""Methods to compare with. Each needs the plant itself, and starts afresh for each task."""
