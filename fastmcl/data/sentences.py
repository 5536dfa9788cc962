"""Captions to embeddings, with a frozen sentence encoder."""

from pathlib import Path

import numpy as np

from fastmcl.data.cache import cache_key, file_version
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, locked


def embed(texts: list[str], encoder: str) -> np.ndarray:
    """float32 `[N, E]`, each of length 1."""
    try:
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar
    except ImportError as error:
        raise UserError("captions need the package sentence-transformers: install fastmcl's extra [text]") from error
    disable_progress_bar()
    try:
        model = SentenceTransformer(encoder, model_kwargs={"use_safetensors": True})
    except Exception as error:  # The library passes on whatever the network or a file raises.
        raise UserError(
            f"cannot load the sentence encoder {encoder} ({' '.join(str(error).split())[:300]}). For an offline node, "
            "run `hf download NAME --local-dir FOLDER` elsewhere and give FOLDER as text.encoder"
        ) from error
    return np.asarray(model.encode(texts, normalize_embeddings=True), np.float32)


def cached_embeddings(texts: list[str], encoder: str, cache: Path) -> np.ndarray:
    """Each distinct text is embedded once, for all ranks and later runs."""
    rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    weights = [file_version(file) for file in sorted(Path(encoder).rglob("*")) if file.is_file()] if encoder else []
    path = cache / "captions" / f"{cache_key([encoder, weights, *rows])}.npy"
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            with atomic_file(path) as file:
                np.save(file, embed(list(rows), encoder))
    return np.load(path)[[rows[text] for text in texts]]
