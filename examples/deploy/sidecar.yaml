# vLLM with pulse beside it. The secret `pulse` holds the store's credentials, and may hold PULSE_TRUST.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: policy
spec:
  replicas: 2
  selector:
    matchLabels: { app: policy }
  template:
    metadata:
      labels: { app: policy }
    spec:
      volumes:
        - name: models
          emptyDir: {}
      initContainers:
        - name: first-pull # vLLM cannot start on an empty folder
          image: pulse:0.2.0
          args: [pull, s3://bucket/policy, /models/policy, --tag, stable, --wait, 30m]
          envFrom: [{ secretRef: { name: pulse } }]
          volumeMounts: [{ name: models, mountPath: /models }]
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args: [/models/policy, --served-model-name, policy]
          env: [{ name: VLLM_SERVER_DEV_MODE, value: "1" }]
          ports: [{ name: http, containerPort: 8000 }]
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts: [{ name: models, mountPath: /models, readOnly: true }]
        - name: pulse
          image: pulse:0.2.0
          args:
            - pull
            - s3://bucket/policy
            - /models/policy
            - --follow
            - --tag=stable
            - --engine=vllm=http://localhost:8000
            - --report=$(POD)
            - --metrics=0.0.0.0:9400
          env: [{ name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }]
          envFrom: [{ secretRef: { name: pulse } }]
          ports: [{ name: metrics, containerPort: 9400 }]
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 10
          readinessProbe: # it asks no store, so an outage there takes no pod out of service
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 10
          volumeMounts: [{ name: models, mountPath: /models }]
