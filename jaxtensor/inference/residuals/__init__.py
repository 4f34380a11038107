"""Tests of iid noise on the residual of a fit."""
