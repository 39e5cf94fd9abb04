"""Make environments and step them under one contract. Imports no torch, so workers start fast."""
