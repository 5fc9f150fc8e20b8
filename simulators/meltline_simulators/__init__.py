"""Simulated instruments that write real file formats and speak real protocols, with known ground truth."""
