"""Serving a model (DLFM paper, II-C): the compact export, ranking and the auction."""

__lazy_modules__ = ["dlfm_jax.serving.ranker"]

from dlfm_jax.serving.auction import RANKING_COLUMNS, AuctionResult, auction
from dlfm_jax.serving.export import export
from dlfm_jax.serving.ranker import BID_COLUMN, Ranker, rank_file

__all__ = ["BID_COLUMN", "RANKING_COLUMNS", "AuctionResult", "Ranker", "auction", "export", "rank_file"]
