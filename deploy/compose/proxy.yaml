# The proxy's service, which the other files here extend.
services:
  proxy:
    build: ../..
    ports:
      - "127.0.0.1:8090:8090" # to widen this, remove TOOLCALL_PROXY_ALLOW_ANONYMOUS below and set a key
    environment: # a name with no value is passed on from your shell
      HF_TOKEN:
      TOOLCALL_PROXY_API_KEY:
      TOOLCALL_PROXY_ALLOW_ANONYMOUS: "true" # only this machine reaches the port; a key, if set, is still required
    read_only: true
    tmpfs: [/tmp] # for the workers' metrics and downloaded templates
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s # open streams have 25 s to finish
    restart: unless-stopped
