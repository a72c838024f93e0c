"""Gives each merchant the category whose embedding is nearest to its name."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
from bank.merchant_categories import Document, IDerivation, Request
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

# A model's name on Hugging Face, or a folder with the same files.
MODEL = "Xenova/all-MiniLM-L6-v2"
CATEGORIES = {
    "entertainment": ["movie theater", "concert tickets", "amusement park"],
    "gas": ["gas station", "fuel station", "oil company"],
    "grocery": ["grocery store", "supermarket"],
    "online": ["online shop", "website", "software subscription"],
    "restaurant": ["restaurant", "restaurant chain", "cafe", "fast food"],
    "retail": ["department store", "clothing store", "electronics store", "furniture store"],
    "travel": ["airline", "hotel", "car rental", "railway"],
}
# How sharply a lead in similarity becomes confidence.
TEMPERATURE = 0.05


def model_file(name: str) -> str:
    return str(Path(MODEL, name) if Path(MODEL).is_dir() else hf_hub_download(MODEL, name))


def unit(vector: Any) -> Any:
    return vector / numpy.linalg.norm(vector)


class Embedder:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_file(model_file("tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=128)
        self.tokenizer = tokenizer.compile()
        self.session = onnxruntime.InferenceSession(model_file("onnx/model.onnx"))

    def encode(self, text: str) -> Any:
        """The mean of the text's token vectors."""
        ids = numpy.array([self.tokenizer.encode(text).ids], dtype=numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return self.session.run(None, inputs)[0][0].mean(axis=0)


class Derivation(IDerivation):
    def __init__(self, open: Request.Open) -> None:
        self.embedder = Embedder()
        self.categories = numpy.array([self.centre(kinds) for kinds in CATEGORIES.values()])

    def centre(self, texts: list[str]) -> Any:
        return unit(sum(unit(self.embedder.encode(text)) for text in texts))

    async def from_merchants(self, read: Request.ReadFromMerchants) -> AsyncIterator[Document]:
        if not read.doc.name:
            return
        weights = numpy.exp(self.categories @ self.centre([read.doc.name]) / TEMPERATURE)
        yield Document(
            merchant_id=read.doc.merchant_id,
            name=read.doc.name,
            category=list(CATEGORIES)[weights.argmax()],
            confidence=round(float(weights.max() / weights.sum()), 3),
        )
