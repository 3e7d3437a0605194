"""Engines bring packed rows to the gather. They know plans and blocks, not orders or column kinds."""
