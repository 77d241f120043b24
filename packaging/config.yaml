# The flags of `updraft serve`, for updraft.service. `man updraft` lists them.
# Name a model, then run: systemctl enable --now updraft

# A hub id, or a folder that every user can read and that is outside /home.
#model-path: HuggingFaceTB/SmolLM2-135M-Instruct

# Set api-key before you listen on any other address.
host: 127.0.0.1
port: 30000
#api-key:

#enable-metrics: true
