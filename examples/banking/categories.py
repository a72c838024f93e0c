"""Gives each merchant the category whose description is nearest to its name."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
from bank.merchant_categories import Document, IDerivation, Request
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

# A model's name on Hugging Face, or a folder with the same files.
MODEL = "Xenova/all-MiniLM-L6-v2"
CATEGORIES = {
    "entertainment": "entertainment: cinema, theatre, concerts, games",
    "gas": "gas station: fuel, petrol, diesel",
    "grocery": "grocery store: supermarket, food market",
    "online": "online service: web shop, subscription, software",
    "restaurant": "restaurant: dining, cafe, pizzeria, grill",
    "retail": "retail store: clothing, electronics, furniture",
    "travel": "travel: airline, hotel, railway, car rental",
}
# How sharply a lead in similarity becomes confidence.
TEMPERATURE = 0.05


def model_file(name: str) -> str:
    return str(Path(MODEL, name) if Path(MODEL).is_dir() else hf_hub_download(MODEL, name))


class Embedder:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(model_file("tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(128)
        self.session = onnxruntime.InferenceSession(model_file("onnx/model.onnx"))

    def encode(self, text: str) -> Any:
        """The mean of the text's token vectors."""
        ids = numpy.array([self.tokenizer.encode(text).ids], dtype=numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return self.session.run(None, inputs)[0][0].mean(axis=0)


class Derivation(IDerivation):
    def __init__(self, open: Request.Open) -> None:
        self.embedder = Embedder()
        self.categories = numpy.array([self.direction(text) for text in CATEGORIES.values()])

    def direction(self, text: str) -> Any:
        vector = self.embedder.encode(text)
        return vector / numpy.linalg.norm(vector)

    async def from_merchants(self, read: Request.ReadFromMerchants) -> AsyncIterator[Document]:
        if not read.doc.name:
            return
        weights = numpy.exp(self.categories @ self.direction(read.doc.name) / TEMPERATURE)
        yield Document(
            merchant_id=read.doc.merchant_id,
            name=read.doc.name,
            category=list(CATEGORIES)[weights.argmax()],
            confidence=round(float(weights.max() / weights.sum()), 3),
        )
