# A Deployment and its Service for an application built on lastwords::Server.
# Replace the name, the image, and the ConfigMap that has the Collector's config.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lastwords-app
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: lastwords-app
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lastwords-app
    spec:
      # stop_timeout (28 s), and time for the Collector; raise the two together. No preStop sleep is needed:
      # in a pod the server goes on serving for shutdown_delay (5 s) after TERM, while the endpoints catch up.
      terminationGracePeriodSeconds: 40
      # A Service whose name starts with "lastwords" would otherwise add LASTWORDS_* variables.
      enableServiceLinks: false
      volumes:
        - name: collector-config
          configMap:
            name: lastwords-app-collector
      # A native sidecar (Kubernetes 1.29), which gets TERM only after the application has flushed and gone.
      # With a Collector outside the pod, drop this and the volume, and change OTEL_EXPORTER_OTLP_ENDPOINT.
      initContainers:
        - name: collector
          restartPolicy: Always
          image: otel/opentelemetry-collector:0.120.0
          args: ["--config=/etc/collector/config.yaml"]
          volumeMounts:
            - name: collector-config
              mountPath: /etc/collector
      containers:
        - name: app
          # The binary must be the entry point, not a shell's child, or TERM never reaches it.
          image: example.com/lastwords-app:1.0.0
          ports:
            - name: http
              containerPort: 3000
            - name: health
              containerPort: 3001
          env:
            - name: LASTWORDS_LISTEN
              value: "0.0.0.0:3000"
            - name: LASTWORDS_HEALTH_LISTEN
              value: "0.0.0.0:3001"
            # Replaces a worker that has grown, before the OOM killer does.
            - name: LASTWORDS_MAX_MEMORY
              value: "70%"
            - name: OTEL_SERVICE_NAME
              value: lastwords-app
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://localhost:4318
          # Allows 70 s, so that boot_timeout (60 s) comes first and the log has the reason.
          startupProbe:
            httpGet:
              path: /readyz
              port: health
            periodSeconds: 1
            failureThreshold: 70
          # Fails within 4 s, inside shutdown_delay.
          readinessProbe:
            httpGet:
              path: /readyz
              port: health
            periodSeconds: 2
            failureThreshold: 2
          # Much slower than stuck_timeout (5 s): a stuck worker is the supervisor's to replace.
          livenessProbe:
            httpGet:
              path: /livez
              port: health
            periodSeconds: 10
            timeoutSeconds: 2
            failureThreshold: 3
          resources:
            requests:
              cpu: 500m
              memory: 256Mi
            limits:
              # Leave room for one more worker: a successor overlaps its predecessor. On cgroup v2,
              # exceeding this kills the supervisor too, and the notes wait in /dev/shm for the restart.
              memory: 512Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
---
apiVersion: v1
kind: Service
metadata:
  name: lastwords-app
spec:
  selector:
    app.kubernetes.io/name: lastwords-app
  ports:
    - name: http
      port: 80
      targetPort: http
