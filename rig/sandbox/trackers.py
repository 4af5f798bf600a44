"""The environment variables that keep experiment trackers from creating runs on their servers.

An argument in the script, such as `wandb.init(mode="online")`, overrides them. Aim has no such variable: it writes to a
local folder, unless the script names a server.
"""

OFFLINE: dict[str, str] = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_DISABLE": "1",  # for comet_ml.Experiment
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "COMET_START_ONLINE": "0",  # for comet_ml.start
    "DVC_NO_ANALYTICS": "1",
    "DVC_STUDIO_OFFLINE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow has no offline mode. With empty values, it starts a new run in the working directory.
    "MLFLOW_REGISTRY_URI": "",
    "MLFLOW_RUN_ID": "",
    "MLFLOW_TRACKING_URI": "",
    "NEPTUNE_MODE": "offline",
    "SWANLAB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}

# These name a server, or something on it, and must be absent: trackio takes even an empty value for a name.
REMOTE = (
    "MLFLOW_EXPERIMENT_ID",
    "TRACKIO_BUCKET_ID",
    "TRACKIO_DATASET_ID",
    "TRACKIO_SERVER_URL",
    "TRACKIO_SPACE_ID",
    "TRACKIO_WEBHOOK_URL",
)
