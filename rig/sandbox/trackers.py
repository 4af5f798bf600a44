"""The environment variables that keep experiment trackers from creating runs on their servers."""

OFFLINE: dict[str, str] = {
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
