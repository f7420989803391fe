"""One KFP component a stage, and the launchers behind them.

The components are in `kfp_rlhf.components.stages`. This module leaves them out, because the KFP SDK is slow to import.
"""
