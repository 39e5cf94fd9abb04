"""Replay the steps that the tape records as CUDA graphs."""
