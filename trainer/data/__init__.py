"""From users' files to packed batches. Only `batch` needs torch."""
