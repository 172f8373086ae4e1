# Landlord as a native sidecar (Kubernetes 1.29 or later). Replace the two images, and make the secret:
#
#   kubectl create secret generic landlord \
#     --from-literal database-url=postgres://app:PASSWORD@postgres:5432/app \
#     --from-literal password=PASSWORD_FOR_THE_APPLICATION
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      labels:
        app: web
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9127"
    spec:
      # The application's own shutdown comes first, and then up to shutdown_timeout of the pooler's.
      terminationGracePeriodSeconds: 60
      initContainers:
        # restartPolicy makes this a sidecar: the application starts once the startup probe passes,
        # and the pooler gets SIGTERM only after the application has exited.
        - name: landlord
          image: registry.example.com/landlord:0.1.0
          restartPolicy: Always
          env:
            - name: LANDLORD_DATABASE_URL
              valueFrom:
                secretKeyRef: { name: landlord, key: database-url }
            - name: LANDLORD_PASSWORD
              valueFrom:
                secretKeyRef: { name: landlord, key: password }
            # Or LANDLORD_CATALOG_URL, for tenants that come and go.
            - { name: LANDLORD_TENANTS, value: "acme=1,globex=2" }
            # For each pod. With LANDLORD__REDIS__URL, tenants' limits hold across pods.
            - { name: LANDLORD_MAX_CONNECTIONS, value: "20" }
            # PostgreSQL's protocol stays on the pod's loopback; the kubelet needs to reach the probes.
            - { name: LANDLORD__HTTP__LISTEN, value: "0.0.0.0:9127" }
            - { name: LANDLORD__SHUTDOWN_TIMEOUT, value: 15s }
            - { name: LANDLORD__LOG_FORMAT, value: json }
          ports:
            - { name: landlord-http, containerPort: 9127 }
          startupProbe:
            httpGet: { path: /healthz, port: 9127 }
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: 9127 }
            periodSeconds: 10
            timeoutSeconds: 3
          readinessProbe:
            httpGet: { path: /readyz, port: 9127 }
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      containers:
        - name: web
          image: registry.example.com/web:1.0.0
          env:
            - { name: PGHOST, value: 127.0.0.1 }
            - { name: PGPORT, value: "6432" }
            - { name: PGDATABASE, value: app }
            - { name: PGUSER, value: web }
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: { name: landlord, key: password }
